#pragma once

#include "launcher/common/protocol.h"
#include "net/address.h"
#include "process_sets/topology.h"

namespace roundel::launcher {

/// The variables that give a process its rank and sizes, under both Roundel's and Horovod's names.
Environment::Values place_variables(const Topology& topology, Rank rank);

/// The variables that torchrun would set, with `store` as the address of PyTorch's store. Omits
/// those in `inherited`, because a name such as RANK may mean something else to the program.
Environment::Values torch_variables(const Topology& topology, Rank rank, const net::Endpoint& store,
                                    const Environment::Values& inherited);

/// Moves the "host:port" entries of `host` to the front. Callers pass the address that ssh used,
/// which is the most likely to work.
std::vector<std::string> preferring(std::string_view host, std::vector<std::string> addresses);

/// Whether processes on the two hosts can reach each other by loopback and Unix sockets.
inline bool is_same_machine(const HostInfo& left, const HostInfo& right) {
  return left.kernel == right.kernel && left.network == right.network;
}

}  // namespace roundel::launcher
