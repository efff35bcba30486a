#pragma once

#include "base/environment.h"
#include "net/address.h"
#include "process_sets/topology.h"

namespace roundel::launcher {

/// The variables that give a process its rank and sizes, under both Roundel's and Horovod's names.
Environment::Values place_variables(const Topology& topology, Rank rank);

/// The variables that torchrun would set, with `store` as the address of PyTorch's store. Omits
/// those in `inherited`, because a name such as RANK may mean something else to the program.
Environment::Values torch_variables(const Topology& topology, Rank rank, const net::Endpoint& store,
                                    const Environment::Values& inherited);

}  // namespace roundel::launcher
