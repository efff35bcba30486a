#pragma once

#include <span>
#include <vector>

#include "ops/collectives/layout.h"
#include "ops/cuda/communicator.h"
#include "ops/cuda/launch_context.h"
#include "ops/cuda/nccl_reduction.h"
#include "ops/cuda/packer.h"

namespace roundel::cuda {

/// Enqueues one batch on a workspace's stream. Not thread-safe.
///
/// The tensors are concatenated, each at a multiple of 16 bytes, and pass through the staging
/// buffer in chunks: pack, call NCCL, unpack. The NCCL calls depend only on negotiated values. Each
/// rank decides locally whether a chunk skips the buffer, which it can if it is in one dense
/// tensor, or for an allreduce in adjacent ones.
class NcclCollective {
 public:
  /// Allocates the outputs of an allgather or alltoall, but enqueues nothing.
  NcclCollective(const LaunchContext& launch, Communicator& communicator, Workspace workspace);

  void run();

 private:
  void allreduce(DType dtype, const NcclReduction& reduction);
  void reducescatter(DType dtype, const NcclReduction& reduction);
  /// Reduces each of `shards` to its member.
  void reduce(const ReduceScatterLayout& layout, const NcclReduction& reduction);
  void broadcast();
  void allgather();
  void alltoall();
  /// Sends `input` to all, and fills `outputs[m]` from member m.
  void allgatherv(const BufferList& input, std::span<const BufferList> outputs);

  /// Returns the address of `range` if its tensors follow each other in memory, and otherwise null.
  [[nodiscard]] std::byte* find_contiguous(const BufferList& tensors, Range range) const;

  void enqueue(std::span<const Call> calls) {
    communicator_.enqueue(launch_, workspace_.stream, calls);
  }
  Packer make_packer(Packer::Direction direction, std::byte* flat, Transform transform = {}) {
    return {communicator_.gpu(), workspace_.stream, direction, flat, transform};
  }
  /// The size of a slot when the staging buffer is divided into `slots` equal slots.
  [[nodiscard]] std::size_t slot_bytes(std::size_t slots) const;

  const LaunchContext& launch_;
  Communicator& communicator_;
  Workspace workspace_;
  const Descriptor& descriptor_;
  std::byte* staging_;
  std::size_t members_;
  std::size_t me_;
  /// allgather, alltoall, gather, scatter: where the data from each member goes.
  std::vector<BufferList> outputs_;
};

}  // namespace roundel::cuda
