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

}  // namespace roundel
