#include "bindings/python/native/framework.h"

#include <optional>
#include <tuple>
#include <utility>

namespace roundel::python {
namespace {

constexpr const char* kCapsule = "roundel.framework";

Ref attribute(PyObject* object, const char* name) {
  return own(PyObject_GetAttrString(object, name));
}

template <typename... Objects>
Ref call(const Ref& function, Objects*... arguments) {
  return own(PyObject_CallFunctionObjArgs(function.get(), arguments..., nullptr));
}

void* stream_handle(const Ref& stream) {
  void* const handle = PyLong_AsVoidPtr(attribute(stream.get(), "cuda_stream").get());
  if (handle == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
  return handle;
}

dlpack::Describe find_describe(PyObject* type) {
  const Ref capsule(PyObject_GetAttrString(type, dlpack::kTableAttribute));
  const auto* table = static_cast<const dlpack::Table*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), dlpack::kTableCapsule) : nullptr);
  PyErr_Clear();
  if (table == nullptr || table->major_version != dlpack::kMajorVersion) return nullptr;
  return table->describe;
}

/// Converts only the dtypes that are usual in training. The adapter handles the others.
std::optional<roundel_dtype> common_dtype(const dlpack::Tensor& tensor) {
  using enum dlpack::TypeCode;
  const auto is = [&](dlpack::TypeCode code, int bits) {
    return tensor.code == code && tensor.bits == bits && tensor.lanes == 1;
  };
  if (is(floating, 32)) return ROUNDEL_FLOAT32;
  if (is(bfloat, 16)) return ROUNDEL_BFLOAT16;
  if (is(floating, 16)) return ROUNDEL_FLOAT16;
  if (is(floating, 64)) return ROUNDEL_FLOAT64;
  if (is(integer, 64)) return ROUNDEL_INT64;
  if (is(integer, 32)) return ROUNDEL_INT32;
  return std::nullopt;
}

}  // namespace

Framework::Framework(PyObject* adapter)
    : view_(attribute(adapter, "view")),
      memory_of_(attribute(adapter, "memory_of")),
      overwritten_(attribute(adapter, "overwritten")),
      from_block_(attribute(adapter, "from_block")),
      from_splits_(attribute(adapter, "from_splits")),
      current_stream_(attribute(adapter, "current_stream")),
      allocation_stream_(attribute(adapter, "allocation_stream")),
      empty_on_(attribute(adapter, "empty_on")),
      plain_types_(attribute(adapter, "plain_types")) {
  if (length(plain_types_.get()) == 0) return;
  describe_ = find_describe(item(plain_types_.get(), 0));
  is_lazy_ = attribute(adapter, "is_lazy");
}

Ref Framework::into_python(std::unique_ptr<Framework> framework) {
  Ref capsule = own(PyCapsule_New(framework.get(), kCapsule, [](PyObject* self) {
    delete static_cast<Framework*>(PyCapsule_GetPointer(self, kCapsule));
  }));
  std::ignore = framework.release();
  return capsule;
}

const Framework& Framework::from_python(PyObject* object) {
  const void* const framework = PyCapsule_GetPointer(object, kCapsule);
  if (framework == nullptr) throw PythonError();
  return *static_cast<const Framework*>(framework);
}

void Framework::describe(PyObject* tensor, bool to_be_overwritten, Tensors& into) const {
  if (describe_by_dlpack(tensor, into)) return;
  into.add(call(view_, tensor, to_be_overwritten ? Py_True : Py_False).get());
}

/// Reading a tensor's attributes through Python costs more than the rest of a submission, so
/// ordinary tensors go through DLPack. Returns false for the others, including invalid ones.
bool Framework::describe_by_dlpack(PyObject* tensor, Tensors& into) const {
  if (describe_ == nullptr) return false;
  auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  if (PySequence_Contains(plain_types_.get(), type) != 1) return false;
  if (call(is_lazy_, tensor).get() != Py_False) return false;
  dlpack::Tensor described{};
  if (describe_(tensor, &described) != 0) {
    PyErr_Clear();
    return false;
  }
  const auto dtype = common_dtype(described);
  const bool is_supported_device =
      described.device_type == dlpack::kCpu || described.device_type == dlpack::kCuda;
  if (!dtype || !is_supported_device || described.strides == nullptr) return false;
  into.add(described, *dtype);
  return true;
}

Ref Framework::memory_of(PyObject* tensor) const {
  return call(memory_of_, tensor);
}

void Framework::mark_overwritten(PyObject* tensors) const {
  call(overwritten_, tensors);
}

Ref Framework::tensor_from(Block block, PyObject* buffer_type) const {
  const Ref arguments = std::move(block).into_python(buffer_type);
  return own(PyObject_CallObject(from_block_.get(), arguments.get()));
}

Ref Framework::tensor_from(std::span<const std::int64_t> splits) const {
  return call(from_splits_, integer_tuple(splits).get());
}

Framework::Stream Framework::current_stream(std::int32_t gpu) const {
  Ref object = call(current_stream_, own(PyLong_FromLong(gpu)).get());
  void* const handle = stream_handle(object);
  return {std::move(object), handle};
}

void* Framework::allocation_stream(std::int32_t gpu) const {
  return stream_handle(call(allocation_stream_, own(PyLong_FromLong(gpu)).get()));
}

Ref Framework::empty_on(const Stream& stream, const roundel_tensor& like) const {
  const Ref shape = integer_tuple(shape_of(like));
  return call(empty_on_, stream.object.get(), own(PyLong_FromLong(like.dtype)).get(), shape.get());
}

}  // namespace roundel::python
