#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <optional>
#include <span>

#include "bindings/python/native/python.h"
#include "third_party/dlpack.h"

namespace roundel::python {

/// Tensors as the C API takes them, with their shapes and strides. All are on one device.
class Tensors {
 public:
  /// From Python's `(address, dtype, shape, strides in bytes)`, to which a GPU adds its ordinal.
  void add(PyObject* view);
  void add(const dlpack::Tensor& tensor, roundel_dtype dtype);
  /// Call it after the last `add`.
  std::span<const roundel_tensor> finish();
  /// Nothing for the CPU.
  [[nodiscard]] std::optional<std::int32_t> gpu() const { return gpu_; }

 private:
  void note_device(std::optional<std::int32_t> gpu);

  std::optional<std::int32_t> gpu_;
  boost::container::small_vector<roundel_tensor, 2> tensors_;
  /// Each tensor's shape, then its strides.
  boost::container::small_vector<std::int64_t, 16> numbers_;
};

}  // namespace roundel::python
