#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "controller/request_table.h"

namespace roundel {

/// Entries that run as one batch.
using Fused = std::vector<const Entry*>;

/// Packs agreed entries into batches of at most `threshold` bytes; a larger entry goes alone.
/// Batches keep the order of their first entries, so nothing falls behind a later barrier.
std::vector<Fused> fuse(std::span<const Entry> agreed, std::size_t threshold);

/// The batch as the member with this index must run it.
Batch make_batch(const Fused& entries, std::size_t member, std::uint64_t number);

/// The batches of requests that every rank has made alike, in this order.
std::vector<Batch> make_voted_batches(std::span<const Request> requests, Rank rank, Rank ranks,
                                      std::size_t threshold);
/// Appends the `Batch::rows` of such an operation.
void add_voted_rows(const Descriptor& descriptor, Rank rank, Rank ranks, Batch& batch);

}  // namespace roundel
