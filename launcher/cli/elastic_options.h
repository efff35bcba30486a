#pragma once

#include <CLI/App.hpp>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/options.h"

// The flags of an elastic job.
namespace roundel::launcher {

void declare_elasticity(CLI::App& parser);

/// Nothing if they do not ask for one; those that then have no effect get a remark. Throws, naming
/// the flag, if a value is bad.
std::optional<Elasticity> read_elasticity(const CLI::App& parser, Rank ranks,
                                          std::vector<std::string>& remarks);

}  // namespace roundel::launcher
