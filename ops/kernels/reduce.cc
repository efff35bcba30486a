#include "ops/kernels/reduce.h"

#include <algorithm>
#include <array>
#include <complex>
#include <cstring>
#include <functional>
#include <limits>

#include "ops/kernels/copy.h"
#include "ops/kernels/internal.h"

namespace roundel::kernels {
namespace {

using Wide = __int128_t;

/// Stores `finish(combine(... combine(start(first), start(second)) ...))` for each element.
template <typename T, typename Start, typename Combine, typename Finish>
void fold(const Operands& operands, Start start, Combine combine, Finish finish) {
  for (std::size_t at = 0; at < operands.into.size(); at += sizeof(T)) {
    const auto load = [&](const std::byte* source) {
      T value{};
      std::memcpy(&value, source + at, sizeof(T));
      return start(value);
    };
    auto total = load(operands.sources.front());
    for (const std::byte* source : operands.sources.subspan(1)) {
      total = combine(total, load(source));
    }
    const T result = finish(total);
    std::memcpy(operands.into.data() + at, &result, sizeof(T));
  }
}

Wide scale(Wide value, double factor) {
  if (factor == 1) return value;
  // Larger than any dtype's range, yet small enough that a sum over all ranks cannot overflow.
  constexpr double kBound = 0x1p100;
  return static_cast<Wide>(std::clamp(static_cast<double>(value) * factor, -kBound, kBound));
}

template <typename T>
void reduce_integers(const Reduction& reduction, const Operands& operands) {
  const auto divisor = static_cast<Rank>(operands.divisor(reduction.op));
  const auto start = [&](T value) { return scale(value, reduction.prescale); };
  const auto combine = [&](Wide a, Wide b) -> Wide {
    switch (reduction.op) {
      case ReduceOp::min: return std::min(a, b);
      case ReduceOp::max: return std::max(a, b);
      case ReduceOp::product:
        return static_cast<T>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
      default: return a + b;
    }
  };
  const auto finish = [&](Wide total) {
    const Wide result = scale(total, reduction.postscale) / divisor;
    return static_cast<T>(
        std::clamp<Wide>(result, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  };
  fold<T>(operands, start, combine, finish);
}

template <typename Real>
void multiply_complex(const Reduction& reduction, const Operands& operands) {
  using Complex = std::complex<Real>;
  fold<Complex>(
      operands, [&](Complex value) { return value * static_cast<Real>(reduction.prescale); },
      std::multiplies<>(),
      [&](Complex total) { return total * static_cast<Real>(reduction.postscale); });
}

template <typename Combine>
void combine_bits(const Operands& operands, Combine combine) {
  // In blocks, because `into` may be any of the sources.
  std::array<std::byte, 1024> memory{};
  for (std::size_t at = 0; at < operands.into.size(); at += memory.size()) {
    const std::span total(memory.data(), std::min(memory.size(), operands.into.size() - at));
    std::copy_n(operands.sources.front() + at, total.size(), total.begin());
    for (const std::byte* source : operands.sources.subspan(1)) {
      std::transform(total.begin(), total.end(), source + at, total.begin(), combine);
    }
    std::ranges::copy(total, &operands.into[at]);
  }
}

/// Handles integers with any reduction, and complex numbers with Product.
void reduce_with_scalars(DType dtype, const Reduction& reduction, const Operands& operands) {
  if (dtype == DType::complex64) return multiply_complex<float>(reduction, operands);
  if (dtype == DType::complex128) return multiply_complex<double>(reduction, operands);
  with_integer(dtype, [&]<typename T>(T) { reduce_integers<T>(reduction, operands); });
}

}  // namespace

void reduce(DType dtype, const Reduction& reduction, const Operands& operands) {
  if (reduction.op == ReduceOp::bit_and) return combine_bits(operands, std::bit_and());
  if (reduction.op == ReduceOp::bit_or) return combine_bits(operands, std::bit_or());
  if (reduction.op == ReduceOp::bit_xor) return combine_bits(operands, std::bit_xor());
  const bool is_product = reduction.op == ReduceOp::product;
  if (is_real_float(dtype)) return reduce_with_vectors(dtype, reduction, operands);
  if (dtype == DType::boolean) {
    // On zeros and ones, Max is "or", and Min and Product are both "and".
    return reduce_with_vectors(DType::uint8, {.op = is_product ? ReduceOp::min : reduction.op},
                               operands);
  }
  if (is_product) return reduce_with_scalars(dtype, reduction, operands);
  if (is_complex(dtype)) {
    return reduce_with_vectors(dtype == DType::complex64 ? DType::float32 : DType::float64,
                               reduction, operands);
  }
  if (reduction.op == ReduceOp::average || reduction != Reduction{.op = reduction.op}) {
    return reduce_with_scalars(dtype, reduction, operands);
  }
  reduce_with_vectors(dtype, reduction, operands);
}

void reduce_and_refill(DType dtype, const Reduction& reduction, const Operands& operands,
                       Refill refill) {
  const bool adds = reduction.op == ReduceOp::sum || reduction.op == ReduceOp::average;
  if (adds && is_real_float(dtype) && operands.sources.size() == 2) {
    return reduce_with_vectors(dtype, reduction, operands, refill);
  }
  reduce(dtype, reduction, operands);
  copy({refill.from, operands.into.size()}, refill.to);
}

}  // namespace roundel::kernels
