#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"
#include "ops/cuda/nccl_reduction.h"

namespace roundel::cuda {

/// Enqueues one batch on Roundel's stream. Only the executor uses it.
///
/// The tensors are concatenated, each at a multiple of 16 bytes, and pass through the staging
/// buffer in chunks: pack, call NCCL, unpack. The NCCL calls depend only on negotiated values. Each
/// rank decides locally whether a chunk skips the buffer, which it can if it is in one dense
/// tensor.
class NcclCollective {
 public:
  using Enqueue = std::function<void(std::span<const Call>)>;

  /// Allocates the outputs of an allgather or alltoall, but enqueues nothing.
  NcclCollective(const LaunchContext& launch, Gpu& gpu, Enqueue enqueue);

  void run();

 private:
  void allreduce(DType dtype, const NcclReduction& reduction);
  void reducescatter(DType dtype, const NcclReduction& reduction);
  void broadcast();
  void allgather();
  void alltoall();
  /// Sends `input` to all, and fills `outputs[m]` from member m.
  void allgatherv(const BufferList& input, std::span<const BufferList> outputs);

  /// The size of a slot when the staging buffer is divided into `slots` equal slots.
  [[nodiscard]] std::size_t slot_bytes(std::size_t slots) const;

  const LaunchContext& launch_;
  Gpu& gpu_;
  Enqueue enqueue_;
  const Descriptor& descriptor_;
  std::byte* staging_;
  std::size_t members_;
  std::size_t me_;
  /// allgather, alltoall: where the data from each member goes.
  std::vector<BufferList> outputs_;
};

}  // namespace roundel::cuda
