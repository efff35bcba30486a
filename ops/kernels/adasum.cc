#include "ops/kernels/adasum.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "ops/kernels/internal.h"

namespace roundel::kernels {
namespace {

/// Converts `a` and `b` to float64 in small blocks, and calls `visit(byte offset, a, b)` on each.
template <typename Visit>
void for_each_block(DType dtype, std::span<const std::byte> a, std::span<const std::byte> b,
                    Visit visit) {
  constexpr std::size_t kBlock = 256;
  std::array<double, kBlock> of_a{};
  std::array<double, kBlock> of_b{};
  const std::size_t size = size_of(dtype);
  for (std::size_t at = 0; at < a.size(); at += kBlock * size) {
    const std::size_t count = std::min(kBlock, (a.size() - at) / size);
    widen(dtype, &a[at], {of_a.data(), count});
    widen(dtype, &b[at], {of_b.data(), count});
    visit(at, std::span(of_a.data(), count), std::span(of_b.data(), count));
  }
}

double weight(double dot, double squared_norm) {
  constexpr double kNegligible = 0x1p-511;
  return squared_norm < kNegligible ? 1 : 1 - dot / (2 * squared_norm);
}

}  // namespace

void Adasum::accumulate(std::span<const std::byte> a, std::span<const std::byte> b) {
  for_each_block(dtype_, a, b, [this](std::size_t, std::span<double> x, std::span<double> y) {
    // Accumulate in locals: the compiler must assume that the members alias the elements.
    auto [aa, ab, bb] = std::array{aa_, ab_, bb_};
    for (std::size_t i = 0; i < x.size(); ++i) {
      aa += x[i] * x[i];
      ab += x[i] * y[i];
      bb += y[i] * y[i];
    }
    std::tie(aa_, ab_, bb_) = std::tie(aa, ab, bb);
  });
}

void Adasum::combine(std::span<const std::byte> a, std::span<const std::byte> b,
                     std::span<std::byte> into) const {
  const double of_a = weight(ab_, aa_);
  const double of_b = weight(ab_, bb_);
  for_each_block(dtype_, a, b, [&](std::size_t at, std::span<double> x, std::span<double> y) {
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = of_a * x[i] + of_b * y[i];
    narrow(dtype_, x, &into[at]);
  });
}

}  // namespace roundel::kernels
