#pragma once

#include <cstdint>
#include <optional>

#include "base/dtype.h"

namespace roundel::kernels {

/// The layout of an IEEE float, or of each part of a complex number.
struct FloatBits {
  int total;
  int fraction;

  /// The bits of infinity. A value is finite unless it has all of them.
  [[nodiscard]] std::uint64_t infinity() const {
    return (std::uint64_t{1} << (total - 1)) - (std::uint64_t{1} << fraction);
  }

  static std::optional<FloatBits> of(DType dtype) {
    switch (dtype) {
      case DType::float16: return FloatBits{16, 10};
      case DType::bfloat16: return FloatBits{16, 7};
      case DType::float32:
      case DType::complex64: return FloatBits{32, 23};
      case DType::float64:
      case DType::complex128: return FloatBits{64, 52};
      default: return std::nullopt;
    }
  }
};

}  // namespace roundel::kernels
