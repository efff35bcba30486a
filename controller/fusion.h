#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "controller/request_table.h"

namespace roundel {

/// Entries that run as one batch.
using Fused = std::vector<const Entry*>;

/// Packs agreed entries into batches of at most `threshold` bytes. A larger entry runs alone.
/// Batches keep the order of their first entries, so no operation moves behind a later barrier.
/// In a group, only neighbours are fused.
std::vector<Fused> fuse(std::span<const Entry> agreed, std::size_t threshold);

/// Appends to `out` the batch of each member that has not joined.
void send_batches(const Fused& entries, std::uint64_t number, std::vector<Envelope>& out);

/// Builds the batches for requests that won a vote, so that every rank has made the same ones.
std::vector<Batch> make_voted_batches(std::span<const Request> requests, Rank rank, Rank ranks,
                                      std::size_t threshold);
/// Appends the `Batch::rows` of an operation that won a vote.
void add_voted_rows(const Descriptor& descriptor, Rank rank, Rank ranks, Batch& batch);

}  // namespace roundel
