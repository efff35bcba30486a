#include "ops/cuda/recipe.h"

#include <bit>

namespace roundel::cuda {
namespace {

Change scaling(DType dtype, double factor, std::size_t divisor) {
  Change change{.factor = factor, .divisor = static_cast<double>(divisor)};
  // As on the CPU: dividing rounds better than multiplying by the reciprocal, unless that is exact.
  if (std::has_single_bit(divisor)) change = {.factor = factor / change.divisor};
  if (change.factor == 1 && change.divisor == 1) return change;
  switch (dtype) {
    case DType::float16: change.kind = Change::Kind::scale_float16; break;
    case DType::bfloat16: change.kind = Change::Kind::scale_bfloat16; break;
    case DType::float32: change.kind = Change::Kind::scale_float32; break;
    default: change.kind = Change::Kind::scale_float64; break;
  }
  return change;
}

/// NCCL's Min and Max of floats drop NaN. Those of integers can be made to pass it on.
std::optional<Recipe> for_extremes(DType dtype, ReduceOp op) {
  if (dtype != DType::float32 && dtype != DType::float64) return std::nullopt;
  const bool is_wide = dtype == DType::float64;
  const Change sort{.kind = is_wide ? Change::Kind::sort_float64 : Change::Kind::sort_float32,
                    .nan_is_greatest = op == ReduceOp::max};
  return Recipe{is_wide ? DType::int64 : DType::int32, op, sort, sort};
}

}  // namespace

std::optional<Recipe> find_recipe(DType dtype, const Reduction& reduction, std::size_t members) {
  const auto [op, prescale, postscale] = reduction;
  const bool is_scaled = prescale != 1 || postscale != 1;
  if (op == ReduceOp::adasum) return std::nullopt;
  if (dtype == DType::boolean) return Recipe{DType::uint8, op};
  if (is_complex(dtype)) {
    if (op == ReduceOp::product) return std::nullopt;
    dtype = dtype == DType::complex64 ? DType::float32 : DType::float64;
  }
  if (!is_real_float(dtype)) {
    // NCCL has no 16-bit integers, and a sum that is to be scaled must not wrap.
    if (size_of(dtype) == 2 || is_scaled || op == ReduceOp::average) return std::nullopt;
    return Recipe{dtype, op};
  }
  if (op == ReduceOp::min || op == ReduceOp::max) {
    return is_scaled ? std::nullopt : for_extremes(dtype, op);
  }
  if (op != ReduceOp::average) {
    return Recipe{dtype, op, scaling(dtype, prescale, 1), scaling(dtype, postscale, 1)};
  }
  // Not ncclAvg, which would leave out the members that have joined. A sum of float16 may overflow
  // where the mean does not, so there the division comes first.
  const bool divides_first = dtype == DType::float16;
  return Recipe{dtype, ReduceOp::sum, scaling(dtype, prescale, divides_first ? members : 1),
                scaling(dtype, postscale, divides_first ? 1 : members)};
}

}  // namespace roundel::cuda
