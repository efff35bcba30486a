#pragma once

#include <span>
#include <string>
#include <vector>

#include "net/bootstrap/bootstrap.h"

// The connections that data transports and relays need. All ranks of a meeting call these together.
namespace roundel::net {

/// Returns a TCP connection to every other rank. Each takes the first route that works, through
/// the named `interfaces` if there are any.
std::vector<Link> connect_all(Bootstrap& bootstrap, std::span<const std::string> interfaces);

/// Connects the first of `neighbours`, who are on this rank's host, with each of the others. A rank
/// that is to have no such links gives none.
std::vector<Link> connect_to_first(Bootstrap& bootstrap, std::span<const Rank> neighbours);

/// Hands the `file` of the first of `neighbours`, the ranks of this rank's host, to the others.
File share_with_neighbours(Bootstrap& bootstrap, std::span<const Rank> neighbours, File file);

}  // namespace roundel::net
