#pragma once

#include <span>
#include <vector>

#include "base/non_movable.h"
#include "ops/collectives/collectives.h"
#include "ops/kernels/reduce.h"

namespace roundel {

/// The dtypes in a batch, in the same order on every member. Each is reduced on its own.
std::vector<DType> dtypes_of(Works works);

/// Reduces what arrives in a round, and this member's own share, into the outputs.
class Reducer : NonMovable {
 public:
  /// One member's share, laid out like the outputs, which it may be.
  struct Own {
    std::size_t member;
    const BufferList& bytes;
    /// Whether the range that follows in `bytes` is the next to be read.
    bool goes_on = false;
  };

  /// For `absent`, see `kernels::Operands`.
  Reducer(DType dtype, const BufferList& outputs, std::size_t absent);

  /// Combines `range` of all in the order of their members, in which `others` must be.
  void reduce(const Reduction& reduction, Range range, const Own& own,
              std::span<const Rounds::Arrival> others);

 private:
  DType dtype_;
  const BufferList& outputs_;
  std::size_t absent_;
  std::vector<const std::byte*> sources_;
  kernels::DefaultRounding rounding_;
};

}  // namespace roundel
