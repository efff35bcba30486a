#include "runtime/gradients/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace roundel::gradients {
namespace {

constexpr std::int32_t kMagnitudeBits = 0x7FFF'FFFF;
constexpr std::int32_t kFloat32Infinity = 0x7F80'0000;
constexpr std::int32_t kFloat16Infinity = 0x7C00;
/// The difference between the exponent biases of float32 and float16.
constexpr std::int32_t kRebias = 112 << 23;

/// A branch would keep the compiler from vectorizing the loops.
std::int32_t choose(bool condition, std::int32_t if_true, std::int32_t if_false) {
  const std::int32_t mask = -static_cast<std::int32_t>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

template <int kDropped>
std::int32_t drop_bits(std::int32_t value) {
  const auto bits = static_cast<std::uint32_t>(value);
  const std::uint32_t odd = (bits >> kDropped) & 1U;
  return static_cast<std::int32_t>((bits + odd + (1U << (kDropped - 1)) - 1) >> kDropped);
}

std::uint16_t with_sign_of(float value, std::int32_t magnitude) {
  return static_cast<std::uint16_t>(((std::bit_cast<std::int32_t>(value) >> 16) & 0x8000) |
                                    magnitude);
}

struct Float16Codec {
  using Stored = std::uint16_t;
  static float decode(Stored half) {
    const std::int32_t magnitude = half & 0x7FFF;
    const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const std::int32_t normal =
        (magnitude << 13) + choose(magnitude < kFloat16Infinity, kRebias, 2 * kRebias);
    return std::bit_cast<float>(((half & 0x8000) << 16) |
                                choose(magnitude < 0x0400, subnormal, normal));
  }
  static Stored encode(float value) {
    const std::int32_t magnitude = std::bit_cast<std::int32_t>(value) & kMagnitudeBits;
    // A float32 near 0.5 has the precision of a subnormal float16.
    const std::int32_t subnormal =
        std::bit_cast<std::int32_t>(std::abs(value) + 0.5F) - std::bit_cast<std::int32_t>(0.5F);
    const std::int32_t rounded = drop_bits<13>(magnitude - kRebias);
    const std::int32_t normal = choose(rounded < kFloat16Infinity, rounded, kFloat16Infinity);
    const std::int32_t number = choose(magnitude < kRebias + (1 << 23), subnormal, normal);
    return with_sign_of(value, choose(magnitude > kFloat32Infinity, 0x7E00, number));
  }
};

struct BFloat16Codec {
  using Stored = std::uint16_t;
  static float decode(Stored half) { return std::bit_cast<float>(std::uint32_t{half} << 16); }
  static Stored encode(float value) {
    const std::int32_t magnitude = std::bit_cast<std::int32_t>(value) & kMagnitudeBits;
    return with_sign_of(value,
                        choose(magnitude > kFloat32Infinity, 0x7FC0, drop_bits<16>(magnitude)));
  }
};

template <typename Float>
struct NativeCodec {
  using Stored = Float;
  static float decode(Stored value) { return static_cast<float>(value); }
  static Stored encode(float value) { return value; }
};

template <typename Body>
void with_codec(DType dtype, Body body) {
  switch (dtype) {
    case DType::float16: return body(Float16Codec());
    case DType::bfloat16: return body(BFloat16Codec());
    case DType::float32: return body(NativeCodec<float>());
    case DType::float64: return body(NativeCodec<double>());
    default: throw invalid_argument("a gradient cannot be cast to or from ", dtype);
  }
}

/// Neither buffer needs alignment.
template <typename From, typename To>
void cast_dense(const std::byte* from, std::byte* to, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    typename From::Stored value{};
    std::memcpy(&value, from + i * sizeof(value), sizeof(value));
    const typename To::Stored result = To::encode(From::decode(value));
    std::memcpy(to + i * sizeof(result), &result, sizeof(result));
  }
}

}  // namespace

bool can_cast(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

void cast(const TensorView& from, DType from_dtype, const TensorView& to, DType to_dtype,
          std::size_t count) {
  void (*convert)(const std::byte*, std::byte*, std::size_t) = nullptr;
  with_codec(from_dtype, [&]<typename From>(From) {
    with_codec(to_dtype, [&]<typename To>(To) { convert = &cast_dense<From, To>; });
  });
  if (from.dense() && to.dense()) return convert(from.data(), to.data(), count);

  constexpr std::size_t kChunk = 512;
  std::array<std::byte, kChunk * sizeof(double)> input{};
  std::array<std::byte, kChunk * sizeof(double)> output{};
  for (std::size_t first = 0; first < count; first += kChunk) {
    const std::size_t size = std::min(kChunk, count - first);
    from.read(first * size_of(from_dtype), std::span(input).first(size * size_of(from_dtype)));
    convert(input.data(), output.data(), size);
    to.write(first * size_of(to_dtype), std::span(output).first(size * size_of(to_dtype)));
  }
}

}  // namespace roundel::gradients
