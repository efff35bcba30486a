#pragma once

#include "ops/collectives/buffer_list.h"
#include "ops/cuda/gpu.h"

namespace roundel::cuda {

/// Collects copies between tensors and one flat buffer, and enqueues them as one kernel. It
/// launches early whenever `PackArgs` is full. Not thread-safe.
class Packer {
 public:
  enum class Direction : std::uint8_t { pack, unpack };

  /// `flat` may be the memory of a dense range itself, which is then transformed in place.
  Packer(Gpu& gpu, Stream stream, Direction direction, std::byte* flat, Transform transform = {});

  /// Adds a copy between `range` of `tensors` and the flat buffer at `offset`.
  Packer& add(const BufferList& tensors, Range range, std::size_t offset = 0);
  Packer& add(const TensorView& view, Range range, std::size_t offset);
  void launch();

 private:
  Gpu& gpu_;
  Stream stream_;
  PackArgs args_;
};

}  // namespace roundel::cuda
