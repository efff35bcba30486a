#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/collectives/collectives.h"

// Maps a batch's tensors to the bytes sent to and received from each member. Each vector has one
// `BufferList` for each active member, and `alignment` is passed to every list.
namespace roundel {

BufferList whole_inputs(Works works, std::size_t alignment = 1);

/// alltoall, gather, scatter: the data to send to each member.
std::vector<BufferList> split_inputs(const CollectiveContext& context, Works works,
                                     std::size_t alignment = 1);

/// allgather, alltoall, gather, scatter: where the data from each member goes. Allocates the
/// outputs that the caller has not given.
std::vector<BufferList> split_outputs(const CollectiveContext& context, Works works,
                                      std::span<const std::int64_t> rows,
                                      std::size_t alignment = 1);

/// Throws if an output could not be allocated and is too large to be received and discarded
/// promptly. The other members would then wait for this rank, so the job must end.
void check_discardable(Works works, std::span<const BufferList> outputs);

/// The buffers of an allgather with uneven sizes. A broadcast is the case with a single sender.
struct GatherBuffers {
  BufferList inputs;
  /// `outputs[m]` receives the data of member m.
  std::vector<BufferList> outputs;
  std::size_t senders;
  Cache cache = cache_for(total_size(outputs));
};

struct ReduceScatterLayout {
  /// This rank's contribution to each member's outputs.
  std::vector<BufferList> shards;
  BufferList outputs;
};

/// reducescatter, reduce: covers only the batch's tensors of `dtype`.
ReduceScatterLayout reducescatter_layout(const CollectiveContext& context, Works works, DType dtype,
                                         std::size_t alignment = 1);

}  // namespace roundel
