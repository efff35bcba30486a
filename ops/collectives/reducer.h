#pragma once

#include <boost/container/small_vector.hpp>
#include <span>
#include <vector>

#include "base/non_movable.h"
#include "ops/collectives/collectives.h"
#include "ops/kernels/reduce.h"

namespace roundel {

/// The dtypes in a batch, in the same order on every member. Each dtype is reduced separately.
std::vector<DType> dtypes_of(Works works);

/// Reduces a round's received data and this rank's input into the outputs. It sets the rounding
/// mode of the thread that constructs it, so only that thread may use it.
class Reducer : NonMovable {
 public:
  /// This rank's input, which has the same layout as the outputs and may be the same memory.
  struct LocalInput {
    std::size_t member;
    const BufferList& bytes;
    /// Whether the next call will read the following range of `bytes`, which is then prefetched.
    bool prefetch_next = false;
  };

  /// `joined_count` is as in `kernels::Operands`.
  Reducer(DType dtype, const BufferList& outputs, std::size_t joined_count)
      : dtype_(dtype), outputs_(outputs), joined_count_(joined_count) {}

  /// Reduces `range` of all inputs in member order. `others` must be sorted by member.
  void reduce(const Reduction& reduction, Range range, const LocalInput& own,
              std::span<const Received> others);

  /// For two members. `outbox` has the other's input for `range`, and gets this rank's for the
  /// range of the same size that follows, as far as there is one.
  void reduce_and_refill(const Reduction& reduction, Range range, const LocalInput& own,
                         std::byte* outbox);

 private:
  /// Calls `reduce_into(output, own input, offset within range)` for each dense run of `range`.
  template <typename ReduceInto>
  void for_each_run(Range range, const BufferList& own, ReduceInto reduce_into) const;

  DType dtype_;
  const BufferList& outputs_;
  std::size_t joined_count_;
  boost::container::small_vector<const std::byte*, 8> sources_;
  kernels::DefaultRounding rounding_;
};

}  // namespace roundel
