#pragma once

#include <CLI/App.hpp>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/options.h"

// The flags of an elastic job.
namespace roundel::launcher {

void declare_elastic_options(CLI::App& parser);

/// Returns nothing if the flags do not make the job elastic, and warns of those that then have no
/// effect. Throws, naming the flag, if a value is bad.
std::optional<ElasticOptions> read_elastic_options(const CLI::App& parser, Rank ranks,
                                                   std::vector<std::string>& warnings);

}  // namespace roundel::launcher
