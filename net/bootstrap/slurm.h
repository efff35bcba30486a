#pragma once

#include <string>
#include <string_view>

#include "base/environment.h"

// srun provides neither a port nor a secret, so each task derives the same ones.
namespace roundel::net {

/// Returns the addresses at which rank 0 may listen: a few ports, derived from the step, on each
/// host that is likely to be rank 0's. On rank 0, throws if its host is not among them.
std::string slurm_address(const Environment& environment, std::string_view step);

/// Returns a secret from the home folder, which a cluster's hosts share. Creates it on first use.
std::string user_key(const Environment& environment);

}  // namespace roundel::net
