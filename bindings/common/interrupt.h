#pragma once

#include <Python.h>

// A Python signal handler that ends a wait leaves its exception, such as KeyboardInterrupt, set on
// the waiting thread. A framework would overwrite that exception with the operation's error, so
// the bindings take it off the thread and raise it again later.
namespace roundel {

/// Holds the GIL for its lifetime. Any thread may create one.
class GilLock {
 public:
  GilLock() : state_(PyGILState_Ensure()) {}
  GilLock(const GilLock&) = delete;
  GilLock& operator=(const GilLock&) = delete;
  ~GilLock() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

/// Clears this thread's exception and returns a new reference to it, or null. Needs the GIL.
inline PyObject* take_exception() {
  PyObject* type = nullptr;
  PyObject* exception = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(exception, traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  return exception;
}

/// Undoes `take_exception`, stealing the reference. Does nothing for null. Needs the GIL.
inline void restore_exception(PyObject* exception) {
  if (exception == nullptr) return;
  PyErr_Restore(PyObject_Type(exception), exception, PyException_GetTraceback(exception));
}

/// Whether this thread runs a Python function called `__init__`. Needs the GIL.
inline bool is_in_constructor() {
  auto* const frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
  if (frame == nullptr) return false;
  PyObject* const code = PyObject_GetAttrString(frame, "f_code");
  PyObject* const name = PyObject_GetAttrString(code, "co_name");
  const bool is_constructor = PyUnicode_CompareWithASCIIString(name, "__init__") == 0;
  Py_DecRef(name);
  Py_DecRef(code);
  return is_constructor;
}

/// A pending call of the interpreter. The first Python code after a failed program is the
/// constructor of TensorFlow's own error, which would turn the exception into a RuntimeError.
inline int raise_outside_constructors(void* exception) {
  if (is_in_constructor() && Py_AddPendingCall(raise_outside_constructors, exception) == 0)
    return 0;
  restore_exception(static_cast<PyObject*>(exception));
  return -1;
}

/// XLA runs small programs on the calling thread, where a signal handler can end the wait. This has
/// the interpreter raise the handler's exception once it is back in Python code.
inline void defer_interrupt() {
  const GilLock gil;
  PyObject* const exception = take_exception();
  if (exception != nullptr && Py_AddPendingCall(raise_outside_constructors, exception) != 0) {
    Py_DecRef(exception);
  }
}

}  // namespace roundel
