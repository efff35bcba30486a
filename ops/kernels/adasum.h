#pragma once

#include <cstddef>
#include <span>

#include "base/dtype.h"

// Adasum of two vectors: (1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b. That is their sum if they are
// orthogonal, and their mean if they are equal. All is computed in float64, on real floats.
namespace roundel::kernels {

class Adasum {
 public:
  explicit Adasum(DType dtype) : dtype_(dtype) {}

  /// Takes in one stretch of both vectors after another.
  void measure(std::span<const std::byte> a, std::span<const std::byte> b);
  /// Once all is measured. `into` may be either of the two.
  void blend(std::span<const std::byte> a, std::span<const std::byte> b,
             std::span<std::byte> into) const;

 private:
  DType dtype_;
  double aa_ = 0;
  double ab_ = 0;
  double bb_ = 0;
};

}  // namespace roundel::kernels
