#pragma once

// The extension uses CPython's stable ABI directly, because that is the only way for one wheel to
// serve Python 3.11 and all later versions. These are the few tools that it needs on top.

#include <Python.h>
#include <roundel.h>

#include <cstdint>
#include <memory>
#include <new>
#include <span>

namespace roundel::python {

/// Thrown when a Python exception has been set.
struct PythonError {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
/// An owned reference. Only a thread that holds the GIL may drop it.
using Ref = std::unique_ptr<PyObject, Decref>;

using Arguments = std::span<PyObject* const>;

/// Owns what a Python function returned, or throws if that failed.
Ref own(PyObject* result);
Ref share(PyObject* object);

/// Turns exceptions into Python's way of failing.
template <typename Body>
PyObject* translated(Body body) try {
  return body().release();
} catch (const PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

/// An exception that has been taken off its thread.
class SavedException {
 public:
  /// Takes the one that is set, if any.
  static SavedException take();
  /// Sets it again, and returns whether there was one.
  bool restore();

 private:
  Ref type_;
  Ref value_;
  Ref traceback_;
};

/// Raises the C API's last error as the package's exception for it.
void check(roundel_status status);

/// Runs `call`, which must not throw, while other Python threads run.
roundel_status without_gil(roundel_status (*call)(void*), void* context);

template <typename Call>
roundel_status without_gil(Call call) {
  return without_gil([](void* context) { return (*static_cast<Call*>(context))(); }, &call);
}

// Each raises a TypeError or ValueError that names `argument`.
std::int64_t to_int64(PyObject* object, const char* argument);
std::int32_t to_int32(PyObject* object, const char* argument);
double to_double(PyObject* object, const char* argument);
/// Null for None. Lives as long as `object`.
const char* to_text(PyObject* object, const char* argument);
double to_timeout(PyObject* object);

/// Borrowed. Raises if `tuple` is none or is too short.
PyObject* item(PyObject* tuple, Py_ssize_t index);
Py_ssize_t length(PyObject* tuple);

/// A tuple of what `make(0)`, `make(1)`, ... return.
template <typename Make>
Ref make_tuple(std::size_t size, Make make) {
  Ref tuple = own(PyTuple_New(static_cast<Py_ssize_t>(size)));
  for (std::size_t i = 0; i < size; ++i) {
    PyTuple_SetItem(tuple.get(), static_cast<Py_ssize_t>(i), make(i).release());
  }
  return tuple;
}

template <typename Integer>
Ref integer_tuple(std::span<const Integer> values) {
  return make_tuple(values.size(),
                    [&](std::size_t i) { return own(PyLong_FromLongLong(values[i])); });
}

}  // namespace roundel::python
