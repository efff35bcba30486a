#pragma once

#include "launcher/common/protocol.h"
#include "net/address.h"
#include "process_sets/topology.h"

namespace roundel::launcher {

/// What tells a process its place, under both Roundel's names and Horovod's.
Environment::Values place_variables(const Topology& topology, Rank rank);

/// The same as torchrun would tell it, with `store` for PyTorch's store. Leaves out what is in
/// `inherited`, since names such as RANK may mean something else to the program.
Environment::Values torch_variables(const Topology& topology, Rank rank, const net::Endpoint& store,
                                    const Environment::Values& inherited);

/// Whether processes on the two can reach each other by loopback and Unix sockets.
inline bool is_same_machine(const Ready& left, const Ready& right) {
  return left.kernel == right.kernel && left.network == right.network;
}

}  // namespace roundel::launcher
