#pragma once

#include <cfenv>
#include <cstddef>
#include <span>

#include "base/descriptor.h"
#include "base/non_movable.h"

namespace roundel::kernels {

/// Gives the thread default rounding and subnormals for one scope. An application thread may have
/// set another floating-point mode, and its results would then differ from those of other ranks.
class DefaultRounding : NonMovable {
 public:
  DefaultRounding() {
    ::fegetmode(&saved_mode_);
    ::fesetmode(FE_DFL_MODE);
  }
  ~DefaultRounding() { ::fesetmode(&saved_mode_); }

 private:
  ::femode_t saved_mode_{};
};

struct Operands {
  /// One for each member, in rank order.
  std::span<const std::byte* const> sources;
  /// May be one of the sources, but must not otherwise overlap them. No buffer needs alignment.
  std::span<std::byte> into;
  /// The number of members that have joined. They have no source, and count as zeros in an Average.
  std::size_t joined_count = 0;
  /// If not null, the next `into.size()` bytes that the caller needs, which the kernel prefetches.
  const std::byte* next = nullptr;

  [[nodiscard]] std::size_t divisor(ReduceOp op) const {
    return op == ReduceOp::average ? sources.size() + joined_count : 1;
  }
};

/// into = postscale × op(prescale × source), where Average also divides by the number of members.
///
/// Sources are combined from first to last, so the result depends only on the inputs. 16-bit floats
/// are computed in float32 and rounded once. Min and Max propagate NaN. Integers wrap, unless they
/// are scaled or averaged: then each scaling truncates toward zero, and sums are exact until the
/// result is clamped to the dtype.
void reduce(DType dtype, const Reduction& reduction, const Operands& operands);

/// A copy of `Operands::into.size()` bytes over a source that has been reduced.
struct Refill {
  const std::byte* from = nullptr;
  /// A source other than `Operands::into`.
  std::byte* to = nullptr;
};

/// Reduces, and then refills. A sum of two sources of floats does both in one pass, in which the
/// copy costs little: the loop waits for the source's cache lines anyway, and then holds them.
void reduce_and_refill(DType dtype, const Reduction& reduction, const Operands& operands,
                       Refill refill);

}  // namespace roundel::kernels
