#pragma once

#include <span>
#include <string>
#include <vector>

#include "net/authentication.h"
#include "net/bootstrap/bootstrap.h"

// Opens connections between ranks other than rank 0, during init.
namespace roundel::net {

/// What connections between the ranks must prove. `Credentials::of_rank` narrows it to one
/// listener.
Credentials credentials_of(const Bootstrap& bootstrap);

/// The error of a rank that has failed to connect to `peer`. `attempts` may be empty.
Error connection_error(const Bootstrap& bootstrap, Rank peer, std::string_view attempts);

/// Connects this rank to its neighbours in a tree. At most one is lower: the parent, which listens
/// at `addresses`. The others connect to `listener`.
Connections connect_to_parent(Bootstrap& bootstrap, std::string_view addresses, File listener,
                              std::span<const Rank> neighbours);

// These are collectives.

/// Connects the first of `local_ranks`, which are all on this host, to each of the others. A rank
/// that needs no such link passes an empty list.
std::vector<Link> connect_to_leader(Bootstrap& bootstrap, std::span<const Rank> local_ranks);

/// Passes `file` from the first of `local_ranks`, the ranks of this host, to the others.
File share_file_on_host(Bootstrap& bootstrap, std::span<const Rank> local_ranks, File file);

}  // namespace roundel::net
