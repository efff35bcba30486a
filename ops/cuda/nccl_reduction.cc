#include "ops/cuda/nccl_reduction.h"

#include <bit>

namespace roundel::cuda {
namespace {

Transform scaling(DType dtype, double factor, std::size_t divisor) {
  Transform transform{.factor = factor, .divisor = static_cast<double>(divisor)};
  // As on the CPU, divide unless the reciprocal is exact, because division rounds better.
  if (std::has_single_bit(divisor)) transform = {.factor = factor / transform.divisor};
  if (transform.factor == 1 && transform.divisor == 1) return transform;
  switch (dtype) {
    case DType::float16: transform.kind = Transform::Kind::scale_float16; break;
    case DType::bfloat16: transform.kind = Transform::Kind::scale_bfloat16; break;
    case DType::float32: transform.kind = Transform::Kind::scale_float32; break;
    default: transform.kind = Transform::Kind::scale_float64; break;
  }
  return transform;
}

/// NCCL's float Min and Max drop NaN, so floats are reduced as integers in which NaN always wins.
std::optional<NcclReduction> min_max_reduction(DType dtype, ReduceOp op) {
  if (dtype != DType::float32 && dtype != DType::float64) return std::nullopt;
  const bool is_wide = dtype == DType::float64;
  const Transform ordered{
      .kind = is_wide ? Transform::Kind::ordered_float64 : Transform::Kind::ordered_float32,
      .nan_is_greatest = op == ReduceOp::max};
  return NcclReduction{is_wide ? DType::int64 : DType::int32, op, ordered, ordered};
}

}  // namespace

std::optional<NcclReduction> to_nccl_reduction(DType dtype, const Reduction& reduction,
                                               std::size_t members) {
  const auto [op, prescale, postscale] = reduction;
  const bool is_scaled = prescale != 1 || postscale != 1;
  if (op == ReduceOp::adasum || is_bitwise(op)) return std::nullopt;
  if (dtype == DType::boolean) return NcclReduction{DType::uint8, op};
  if (is_complex(dtype)) {
    if (op == ReduceOp::product) return std::nullopt;
    dtype = dtype == DType::complex64 ? DType::float32 : DType::float64;
  }
  if (!is_real_float(dtype)) {
    // NCCL has no 16-bit integers, and a sum that is to be scaled must not wrap.
    if (size_of(dtype) == 2 || is_scaled || op == ReduceOp::average) return std::nullopt;
    return NcclReduction{dtype, op};
  }
  if (op == ReduceOp::min || op == ReduceOp::max) {
    return is_scaled ? std::nullopt : min_max_reduction(dtype, op);
  }
  if (op != ReduceOp::average) {
    return NcclReduction{dtype, op, scaling(dtype, prescale, 1), scaling(dtype, postscale, 1)};
  }
  // ncclAvg would not count the members that have joined. For float16 the division comes first,
  // because the sum may overflow where the mean does not.
  const bool divides_first = dtype == DType::float16;
  return NcclReduction{dtype, ReduceOp::sum, scaling(dtype, prescale, divides_first ? members : 1),
                       scaling(dtype, postscale, divides_first ? 1 : members)};
}

}  // namespace roundel::cuda
