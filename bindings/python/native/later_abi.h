#pragma once

// What Python 3.9 has, but the stable ABI names only later, in the version given with each. The
// releases in between no longer change. They have the same functions and values, except for the two
// flags of 3.10, which 3.9 ignores. Only calls on a hot path are here.

#include <Python.h>
#include <dlfcn.h>

#include <cstddef>

namespace roundel::python::later_abi {

/// Python's headers do not declare such a function for the stable ABI of 3.9.
template <typename Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
}

// 3.10
inline const auto as_utf8 = find<const char*(PyObject*, Py_ssize_t*)>("PyUnicode_AsUTF8AndSize");
constexpr int kFastCall = 0x80;
constexpr unsigned int kDisallowInstantiation = 1U << 7;
constexpr unsigned int kImmutableType = 1U << 8;

// 3.11
constexpr int kGetBufferSlot = 1;
constexpr int kBufferWithStrides = 0x18;
/// `Py_buffer`.
struct BufferView {
  void* data;
  PyObject* owner;
  Py_ssize_t size;
  Py_ssize_t item_size;
  int is_read_only;
  int ndim;
  const char* format;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  Py_ssize_t* suboffsets;
  void* internal;
};
inline const auto get_buffer = find<int(PyObject*, BufferView*, int)>("PyObject_GetBuffer");
inline const auto release_buffer = find<void(BufferView*)>("PyBuffer_Release");
inline const auto fill_buffer =
    find<int(BufferView*, PyObject*, void*, Py_ssize_t, int, int)>("PyBuffer_FillInfo");

// 3.12
constexpr unsigned int kHasVectorcall = 1U << 11;
constexpr std::size_t kVectorcallOffsetFlag = std::size_t{1} << 63;

}  // namespace roundel::python::later_abi
