#include "ops/kernels/reduce.h"

#include "ops/kernels/internal.h"

namespace roundel::kernels {

void reduce(DType dtype, const Reduction& reduction, const Operands& operands) {
  const bool is_product = reduction.op == ReduceOp::product;
  switch (dtype) {
    case DType::float16:
    case DType::bfloat16:
    case DType::float32:
    case DType::float64: return reduce_with_vectors(dtype, reduction, operands);
    case DType::complex64:
    case DType::complex128:
      if (is_product) return reduce_with_scalars(dtype, reduction, operands);
      return reduce_with_vectors(dtype == DType::complex64 ? DType::float32 : DType::float64,
                                 reduction, operands);
    case DType::boolean:
      // On zeros and ones, Max is "or", and Min and Product are both "and".
      return reduce_with_vectors(DType::uint8, {.op = is_product ? ReduceOp::min : reduction.op},
                                 operands);
    default:
      if (is_product || reduction.op == ReduceOp::average ||
          reduction != Reduction{.op = reduction.op}) {
        return reduce_with_scalars(dtype, reduction, operands);
      }
      return reduce_with_vectors(dtype, reduction, operands);
  }
}

}  // namespace roundel::kernels
