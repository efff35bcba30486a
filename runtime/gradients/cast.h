#pragma once

#include <cstddef>

#include "base/tensor_view.h"

namespace roundel::gradients {

/// Whether `cast` takes this dtype: float16, bfloat16, float32 or float64.
bool can_cast(DType dtype);

/// Converts `count` elements in host memory by way of float32, and rounds to nearest even.
void cast(const TensorView& from, DType from_dtype, const TensorView& to, DType to_dtype,
          std::size_t count);

}  // namespace roundel::gradients
