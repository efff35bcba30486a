#pragma once

#include "ops/collectives/buffer_list.h"
#include "ops/cuda/gpu.h"

namespace roundel::cuda {

/// Collects copies between tensors and one flat buffer, and queues them on the GPU's stream as one
/// kernel. It takes another only for each 384 tensors.
class Packer {
 public:
  enum class Direction : std::uint8_t { pack, unpack };

  /// `flat` may be the very memory of a dense range.
  Packer(Gpu& gpu, Direction direction, std::byte* flat, Change change = {});

  /// Pairs `range` of `tensors` with the bytes of the buffer from `offset` on.
  Packer& add(const BufferList& tensors, Range range, std::size_t offset = 0);
  void launch();

 private:
  void add_stretch(const TensorView& view, Range range, std::size_t offset);

  Gpu& gpu_;
  Moves moves_;
};

}  // namespace roundel::cuda
