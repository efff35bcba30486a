#pragma once

#include <span>
#include <string>
#include <vector>

#include "net/bootstrap/bootstrap.h"

// Collectives over all ranks, which open the connections of the transports and relay groups.
namespace roundel::net {

/// Returns a TCP connection to every other rank, each over the first route that works. Only the
/// named `interfaces` are used, if there are any.
std::vector<Link> connect_all(Bootstrap& bootstrap, std::span<const std::string> interfaces);

/// Connects the first of `local_ranks`, which are all on this host, to each of the others. A rank
/// that needs no such link passes an empty list.
std::vector<Link> connect_to_leader(Bootstrap& bootstrap, std::span<const Rank> local_ranks);

/// Passes `file` from the first of `local_ranks`, the ranks of this host, to the others.
File share_file_on_host(Bootstrap& bootstrap, std::span<const Rank> local_ranks, File file);

}  // namespace roundel::net
