#include "bindings/tensorflow/interrupt.h"

#include <Python.h>
#include <roundel.h>

#include <utility>

namespace roundel::tf {
namespace {

struct Raised {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
};

thread_local Raised saved_interrupt;

}  // namespace

void save_interrupt() {
  const PyGILState_STATE state = PyGILState_Ensure();
  auto& [type, value, traceback] = saved_interrupt;
  for (PyObject* unclaimed : {type, value, traceback}) Py_DecRef(unclaimed);
  PyErr_Fetch(&type, &value, &traceback);
  PyGILState_Release(state);
}

}  // namespace roundel::tf

/// Sets this thread's saved exception, if it has one. The caller holds the GIL.
extern "C" ROUNDEL_API void roundel_tensorflow_raise_interrupt() {
  const auto [type, value, traceback] = std::exchange(roundel::tf::saved_interrupt, {});
  PyErr_Restore(type, value, traceback);
}
