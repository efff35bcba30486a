#pragma once

#include <cstddef>
#include <optional>

#include "base/descriptor.h"
#include "ops/cuda/pack_args.h"

namespace roundel::cuda {

/// A reduction in NCCL's terms, with the transforms to apply when packing and unpacking.
struct NcclReduction {
  DType dtype{};
  ReduceOp op{};
  Transform before;
  Transform after;
};

/// Returns nothing if NCCL cannot match `kernels::reduce` up to rounding. `members` is the size of
/// the process set, including the members that have joined.
std::optional<NcclReduction> to_nccl_reduction(DType dtype, const Reduction& reduction,
                                               std::size_t members);

}  // namespace roundel::cuda
