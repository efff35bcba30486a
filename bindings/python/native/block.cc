#include "bindings/python/native/block.h"

#include <array>

#include "bindings/common/request.h"
#include "bindings/python/native/later_abi.h"

namespace roundel::python {
namespace {

/// The alignment that frameworks give their own tensors.
constexpr std::size_t kAlignment = 64;

struct Buffer {
  PyObject header;
  void* memory;
  Py_ssize_t size;
};

Buffer& buffer_of(PyObject* object) {
  return *reinterpret_cast<Buffer*>(object);
}

int get_buffer(PyObject* self, later_abi::BufferView* view, int flags) {
  return later_abi::fill_buffer(view, self, buffer_of(self).memory, buffer_of(self).size, 0, flags);
}

void destroy(PyObject* self) {
  const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(self)));
  std::free(buffer_of(self).memory);
  PyObject_Free(self);
}

}  // namespace

Block::Block(const roundel_tensor& like)
    : dtype_(like.dtype),
      shape_(like.shape, like.shape + like.ndim),
      size_(dense_bytes(dtype_, shape_)),
      memory_(std::aligned_alloc(kAlignment, (size_ / kAlignment + 1) * kAlignment)) {}

Ref Block::make_type() {
  std::array slots{PyType_Slot{later_abi::kGetBufferSlot, reinterpret_cast<void*>(&get_buffer)},
                   PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(&destroy)},
                   PyType_Slot{0, nullptr}};
  PyType_Spec spec{.name = "roundel._native.Buffer",
                   .basicsize = sizeof(Buffer),
                   .itemsize = 0,
                   .flags = Py_TPFLAGS_DEFAULT | later_abi::kDisallowInstantiation,
                   .slots = slots.data()};
  return own(PyType_FromSpec(&spec));
}

Ref Block::into_python(PyObject* type) && {
  const Ref buffer = own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
  buffer_of(buffer.get()).memory = memory_.release();
  buffer_of(buffer.get()).size = static_cast<Py_ssize_t>(size_);
  const Ref shape = integer_tuple<std::int64_t>(shape_);
  return own(Py_BuildValue("OiO", buffer.get(), dtype_, shape.get()));
}

}  // namespace roundel::python
