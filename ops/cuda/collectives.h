#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/cuda/gpu.h"
#include "ops/cuda/launch_context.h"
#include "ops/cuda/recipe.h"

namespace roundel::cuda {

/// Queues one batch on the GPU's stream.
///
/// Tensors are laid end to end, each at a multiple of 16 bytes, and go through the staging buffer a
/// chunk at a time: pack, call NCCL, unpack. The calls depend only on what the ranks have agreed.
/// Each rank decides for itself whether a chunk can skip the buffer, as it can if it lies within
/// one dense tensor.
class Collective {
 public:
  using Enqueue = std::function<void(std::span<const Call>)>;

  /// Allocates the outputs of an allgather or alltoall, and leaves the GPU alone.
  Collective(const LaunchContext& launch_context, Gpu& gpu, Enqueue enqueue);

  void run();

 private:
  void allreduce(DType dtype, const Recipe& recipe);
  void reducescatter(DType dtype, const Recipe& recipe);
  void broadcast();
  void allgather();
  void alltoall();
  /// Sends `input` to all, and fills `outputs[m]` from member m.
  void share(const BufferList& input, std::span<const BufferList> outputs);

  /// The size of each of so many equal parts of the staging buffer.
  [[nodiscard]] std::size_t slot_bytes(std::size_t slots) const;

  const LaunchContext& launch_context_;
  Gpu& gpu_;
  Enqueue enqueue_;
  const Descriptor& descriptor_;
  std::byte* staging_;
  std::size_t members_;
  std::size_t me_;
  /// allgather, alltoall: what comes from each member.
  std::vector<BufferList> arrivals_;
};

}  // namespace roundel::cuda
