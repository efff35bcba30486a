#include "bindings/python/native/python.h"

#include <unistd.h>

#include <cstring>

#include "bindings/python/native/later_abi.h"

namespace roundel::python {
namespace {

[[noreturn]] void reject(PyObject* type, const char* argument, const char* expected,
                         PyObject* given) {
  PyErr_Clear();
  PyErr_Format(type, "%s must be %s, not %.200R", argument, expected, given);
  throw PythonError();
}

Ref decode(const char* text) {
  return own(PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "replace"));
}

}  // namespace

Ref own(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Ref(result);
}

Ref share(PyObject* object) {
  Py_INCREF(object);
  return Ref(object);
}

PyObject* set_exception(const Failure& failure) try {
  const Ref message = decode(failure.what());
  const Ref name = decode(failure.name.c_str());
  const Ref ranks = integer_tuple<std::int32_t>(failure.ranks);
  const Ref errors = own(PyImport_ImportModule("roundel._errors"));
  const Ref exception = own(PyObject_CallMethod(errors.get(), "from_status", "iOOO", failure.status,
                                                message.get(), name.get(), ranks.get()));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
  return nullptr;
} catch (const PythonError&) {
  return nullptr;
}

void check(roundel_status status) {
  // A signal handler's exception takes precedence over any result.
  if (PyErr_Occurred() != nullptr) throw PythonError();
  throw_if_failed(status);
}

roundel_status without_gil(roundel_status (*call)(void*), void* context) {
  PyThreadState* const thread = PyEval_SaveThread();
  const roundel_status status = call(context);
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    // Before Python 3.14, an exiting interpreter ends a daemon thread here by unwinding its stack.
    // That would drop the callers' references without the GIL, so block the thread instead.
    while (true) ::pause();
  }
  return status;
}

std::int64_t to_int64(PyObject* object, const char* argument) {
  const std::int64_t value = PyLong_AsLongLong(object);
  if (value != -1 || PyErr_Occurred() == nullptr) return value;
  if (PyErr_ExceptionMatches(PyExc_OverflowError) != 0) {
    reject(PyExc_ValueError, argument, "within 64 bits", object);
  }
  reject(PyExc_TypeError, argument, "an int", object);
}

std::int32_t to_int32(PyObject* object, const char* argument) {
  const std::int64_t value = to_int64(object, argument);
  const auto narrow = static_cast<std::int32_t>(value);
  if (narrow != value) reject(PyExc_ValueError, argument, "within 32 bits", object);
  return narrow;
}

double to_double(PyObject* object, const char* argument) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) {
    reject(PyExc_TypeError, argument, "a number", object);
  }
  return value;
}

const char* to_text(PyObject* object, const char* argument) {
  if (object == Py_None) return nullptr;
  if (PyUnicode_Check(object) == 0) reject(PyExc_TypeError, argument, "a str", object);
  Py_ssize_t size = 0;
  const char* const text = later_abi::as_utf8(object, &size);
  if (text == nullptr || std::strlen(text) != static_cast<std::size_t>(size)) {
    reject(PyExc_ValueError, argument, "valid Unicode without NUL", object);
  }
  return text;
}

double to_timeout(PyObject* object) {
  if (object == Py_None) return ROUNDEL_NO_TIMEOUT;
  const double seconds = to_double(object, "timeout");
  if (seconds >= 0) return seconds;
  reject(PyExc_ValueError, "timeout", "None or a number of seconds, 0 or more", object);
}

PyObject* item(PyObject* tuple, Py_ssize_t index) {
  PyObject* const found = PyTuple_GetItem(tuple, index);
  if (found == nullptr) throw PythonError();
  return found;
}

Py_ssize_t length(PyObject* tuple) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0) throw PythonError();
  return size;
}

}  // namespace roundel::python
