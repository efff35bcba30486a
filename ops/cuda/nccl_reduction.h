#pragma once

#include <cstddef>
#include <optional>

#include "base/descriptor.h"
#include "ops/cuda/moves.h"

namespace roundel::cuda {

/// A reduction as NCCL can do it, with what the kernel does to each element before and after.
struct Recipe {
  DType dtype{};
  ReduceOp op{};
  Change before;
  Change after;
};

/// Nothing if NCCL cannot give the result that `kernels::reduce` defines, rounding apart.
/// `members` is the size of the process set, with those that have joined.
std::optional<Recipe> find_recipe(DType dtype, const Reduction& reduction, std::size_t members);

}  // namespace roundel::cuda
