#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "bindings/common/request.h"
#include "bindings/python/native/python.h"
#include "third_party/dlpack.h"

namespace roundel::python {

/// A `TensorList` of Python tensors, which must all be on one device. Needs the GIL.
class Tensors {
 public:
  /// Takes a `View`, as `roundel/_native.pyi` defines it.
  void add(PyObject* view);
  void add(const dlpack::Tensor& tensor, roundel_dtype dtype);
  std::span<const roundel_tensor> finish() { return list_.finish(); }
  /// The GPU's ordinal, or nothing for host memory.
  [[nodiscard]] std::optional<std::int32_t> gpu() const { return gpu_; }

 private:
  void check_device(std::optional<std::int32_t> gpu);

  std::optional<std::int32_t> gpu_;
  TensorList list_;
};

}  // namespace roundel::python
