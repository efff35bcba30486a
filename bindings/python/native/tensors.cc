#include "bindings/python/native/tensors.h"

namespace roundel::python {

void Tensors::add(PyObject* view) {
  check_device(length(view) > 4 ? std::optional(to_int32(item(view, 4), "a GPU")) : std::nullopt);
  void* const data = PyLong_AsVoidPtr(item(view, 0));
  if (data == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
  const roundel_dtype dtype = to_int32(item(view, 1), "a dtype");
  const auto reader = [](PyObject* tuple) {
    return [tuple](int axis) { return to_int64(item(tuple, axis), "a dimension or stride"); };
  };
  PyObject* const shape = item(view, 2);
  list_.add(data, dtype, static_cast<std::int32_t>(length(shape)), reader(shape),
            reader(item(view, 3)));
}

void Tensors::add(const dlpack::Tensor& tensor, roundel_dtype dtype) {
  check_device(tensor.device_type == dlpack::kCuda ? std::optional(tensor.device_id)
                                                   : std::nullopt);
  list_.add(
      static_cast<char*>(tensor.data) + tensor.byte_offset, dtype, tensor.ndim,
      [&](int axis) { return tensor.shape[axis]; },
      [&](int axis) { return tensor.strides[axis] * (tensor.bits / 8); });
}

void Tensors::check_device(std::optional<std::int32_t> gpu) {
  if (list_.empty()) gpu_ = gpu;
  if (gpu == gpu_) return;
  PyErr_SetString(PyExc_ValueError, "the tensors of a group must all be on the same device");
  throw PythonError();
}

}  // namespace roundel::python
