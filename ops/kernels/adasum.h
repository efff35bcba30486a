#pragma once

#include <cstddef>
#include <span>

#include "base/dtype.h"

// Adasum of two real vectors: (1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b, computed in float64. The
// result is their sum if they are orthogonal, and their mean if they are equal.
namespace roundel::kernels {

class Adasum {
 public:
  explicit Adasum(DType dtype) : dtype_(dtype) {}

  /// Adds the next chunk of both vectors to the dot product and the norms.
  void accumulate(std::span<const std::byte> a, std::span<const std::byte> b);
  /// Computes one chunk of the result, after all chunks are accumulated. `into` may be `a` or `b`.
  void combine(std::span<const std::byte> a, std::span<const std::byte> b,
               std::span<std::byte> into) const;

 private:
  DType dtype_;
  double aa_ = 0;
  double ab_ = 0;
  double bb_ = 0;
};

}  // namespace roundel::kernels
