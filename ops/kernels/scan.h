#pragma once

#include <cstdint>

#include "base/tensor_view.h"
#include "ops/kernels/float_bits.h"

// Reads whole tensors in host memory for the guards.
namespace roundel::kernels {

/// Whether every element is finite, and would be if it were doubled `headroom` times. That is true
/// of any tensor whose dtype has no `FloatBits`.
bool is_finite(const TensorView& view, const TensorType& type, int headroom = 0);

/// A hash of the bytes from `begin` to `end`, in row-major order whatever the layout.
std::uint64_t checksum(const TensorView& view, std::size_t begin, std::size_t end);

}  // namespace roundel::kernels
