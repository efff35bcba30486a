#pragma once

// Calling conventions that the stable ABI names only after Python 3.9, in the version given with
// each. None needs a symbol. The releases in between, which no longer change, have them with the
// same values, except for the two flags of 3.10, which 3.9 ignores.

#include <Python.h>

#include <cstddef>

namespace roundel::python::later_abi {

// 3.10
constexpr int kFastCall = 0x80;
constexpr unsigned int kDisallowInstantiation = 1U << 7;
constexpr unsigned int kImmutableType = 1U << 8;

// 3.11
constexpr int kGetBufferSlot = 1;
constexpr int kBufferWantsFormat = 0x4;
constexpr int kBufferWantsShape = 0x8;
constexpr int kBufferWantsStrides = 0x10;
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

// 3.12
constexpr unsigned int kHasVectorcall = 1U << 11;
constexpr std::size_t kVectorcallOffsetFlag = std::size_t{1} << 63;

}  // namespace roundel::python::later_abi
