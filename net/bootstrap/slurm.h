#pragma once

#include <string>
#include <string_view>

#include "base/environment.h"

// srun gives its tasks neither a port nor a secret, so between hosts each works out the same ones.
namespace roundel::net {

/// A few ports, picked by the step's id, on the first host of a list such as "node[07-09],gpu1".
std::string slurm_address(std::string_view nodes, std::string_view step);

/// A secret in the user's home folder, which a cluster's hosts share. It is made on first use.
std::string user_key(const Environment& environment);

}  // namespace roundel::net
