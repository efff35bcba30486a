#pragma once

#include <string>
#include <string_view>

#include "base/environment.h"

// srun provides neither a port nor a secret, so in a multi-host job each task derives the same
// ones.
namespace roundel::net {

/// Returns a few ports, derived from the step's id, on the first host of "node[07-09],gpu1" or the
/// like.
std::string slurm_address(std::string_view nodes, std::string_view step);

/// Returns a secret from the home folder, which a cluster's hosts share. Creates it on first use.
std::string user_key(const Environment& environment);

}  // namespace roundel::net
