#pragma once

#include <cfenv>
#include <cstddef>
#include <span>

#include "base/descriptor.h"
#include "base/non_movable.h"

namespace roundel::kernels {

/// While it exists, its thread has the default rounding and keeps subnormal numbers. A user's
/// thread may have other habits, and would get other bits than the rest of the ranks.
class DefaultRounding : NonMovable {
 public:
  DefaultRounding() {
    ::fegetmode(&habits_);
    ::fesetmode(FE_DFL_MODE);
  }
  ~DefaultRounding() { ::fesetmode(&habits_); }

 private:
  ::femode_t habits_{};
};

struct Operands {
  /// One for each member, in rank order.
  std::span<const std::byte* const> sources;
  /// May be one of the sources, but overlaps none otherwise. None need be aligned.
  std::span<std::byte> into;
  /// Members that have joined. They have no source, and only count in an Average, as zeros.
  std::size_t absent = 0;
  /// If not null, as many bytes that are needed next. They are fetched from memory meanwhile.
  const std::byte* next = nullptr;

  [[nodiscard]] std::size_t divisor(ReduceOp op) const {
    return op == ReduceOp::average ? sources.size() + absent : 1;
  }
};

/// into = postscale × op(prescale × source), where Average also divides by the number of members.
///
/// Sources are combined from first to last, so the result depends on nothing but the inputs.
/// 16-bit floats are computed in float32 and rounded once. Min and Max pass NaN on. Integers wrap,
/// unless they are scaled or averaged: then each scaling truncates toward zero, and sums are exact
/// until the result is clamped to the dtype.
void reduce(DType dtype, const Reduction& reduction, const Operands& operands);

}  // namespace roundel::kernels
