#pragma once

#include <string>
#include <string_view>

#include "base/environment.h"

// srun provides neither a port nor a secret, so each task derives the same ones.
namespace roundel::net {

/// Returns a few ports, derived from the step, on the first host of a list like "node[07-09],gpu1".
std::string slurm_address(std::string_view nodes, std::string_view step);

/// Returns a secret from the home folder, which a cluster's hosts share. Creates it on first use.
std::string user_key(const Environment& environment);

}  // namespace roundel::net
