#pragma once

// Helpers over CPython's stable ABI. The extension uses that ABI directly, so that one wheel serves
// Python 3.9 and all later versions.

#include <Python.h>
#include <roundel.h>

#include <cstdint>
#include <memory>
#include <new>
#include <span>

#include "bindings/common/error.h"

namespace roundel::python {

/// Thrown when a Python exception has been set.
struct PythonError {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
/// An owned reference. Only a thread that holds the GIL may drop it.
using Ref = std::unique_ptr<PyObject, Decref>;

using Arguments = std::span<PyObject* const>;

/// Takes over a new reference. Throws `PythonError` for null, which is how CPython signals errors.
Ref own(PyObject* result);
Ref share(PyObject* object);

/// `PyObject_CallNoArgs`, which the stable ABI has only from 3.10.
inline PyObject* call_without_arguments(PyObject* callable) {
  return PyObject_CallObject(callable, nullptr);
}

/// The name of an attribute that is read often. Python finds interned names faster.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(own(PyUnicode_InternFromString(name)).release()) {}

  [[nodiscard]] Ref of(PyObject* object) const { return own(PyObject_GetAttr(object, name_)); }
  /// Returns null if reading the attribute raises.
  [[nodiscard]] Ref find(PyObject* object) const {
    Ref value(PyObject_GetAttr(object, name_));
    if (!value) PyErr_Clear();
    return value;
  }
  void set(PyObject* object, PyObject* value) const {
    if (PyObject_SetAttr(object, name_, value) != 0) throw PythonError();
  }

 private:
  /// Never released, because a static `Attribute` outlives the interpreter.
  PyObject* name_;
};

/// Sets the Python exception that `roundel._errors` chooses for the failure, and returns null.
PyObject* set_exception(const Failure& failure);

/// Wraps every entry point: turns a C++ exception into a Python exception and a null result.
template <typename Body>
PyObject* translated(Body body) try {
  return body().release();
} catch (const PythonError&) {
  return nullptr;
} catch (const Failure& failure) {
  return set_exception(failure);
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

/// Throws if the status is an error, or if a signal handler raised an exception during the call.
void check(roundel_status status);

/// Runs `call`, which must not throw, with the GIL released.
roundel_status without_gil(roundel_status (*call)(void*), void* context);

template <typename Call>
roundel_status without_gil(Call call) {
  return without_gil([](void* context) { return (*static_cast<Call*>(context))(); }, &call);
}

// For a bad value, these conversions raise a TypeError or ValueError that names `argument`.
std::int64_t to_int64(PyObject* object, const char* argument);
std::int32_t to_int32(PyObject* object, const char* argument);
double to_double(PyObject* object, const char* argument);
/// Returns null for None. The text lives as long as `object`.
const char* to_text(PyObject* object, const char* argument);
double to_timeout(PyObject* object);

/// Returns a borrowed reference. Raises if `tuple` is not a tuple or is too short.
PyObject* item(PyObject* tuple, Py_ssize_t index);
Py_ssize_t length(PyObject* tuple);

/// Returns the tuple `(make(0), ..., make(size - 1))`.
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
