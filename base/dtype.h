#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace roundel {

/// The values are those of `roundel_dtype`.
enum class DType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  last = float8_e8m0fnu,
};

std::size_t size_of(DType dtype);
std::string to_text(DType dtype);

inline bool is_real_float(DType dtype) {
  return dtype >= DType::float16 && dtype <= DType::float64;
}

/// Roundel moves these, but has no arithmetic for them.
inline bool is_float8(DType dtype) {
  return dtype >= DType::float8_e4m3fn && dtype <= DType::float8_e8m0fnu;
}
inline bool is_complex(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128;
}

}  // namespace roundel
