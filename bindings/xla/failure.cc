#include "bindings/xla/failure.h"

#include <Python.h>

#include <mutex>
#include <optional>

namespace roundel::xla {
namespace {

std::mutex latest_mutex;
std::optional<Failure> latest_failure;

/// Takes over the reference to the exception.
int raise_pending(void* pending) {
  auto* const exception = static_cast<PyObject*>(pending);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception)), exception);
  Py_DecRef(exception);
  return -1;
}

/// XLA runs a small program on the calling thread, where a signal handler that ends the wait leaves
/// its exception, such as KeyboardInterrupt. JAX would replace that with the program's error.
void postpone_interrupt() {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* type = nullptr;
  PyObject* exception = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  if (exception != nullptr && Py_AddPendingCall(raise_pending, exception) != 0) {
    Py_DecRef(exception);
  }
  PyGILState_Release(state);
}

std::optional<Failure> copy_latest() {
  const std::scoped_lock lock(latest_mutex);
  return latest_failure;
}

}  // namespace

void tell_python(const Failure& failure) {
  if (failure.status == ROUNDEL_INTERRUPTED) postpone_interrupt();
  const std::scoped_lock lock(latest_mutex);
  latest_failure = failure;
}

}  // namespace roundel::xla

/// Passes the handler's latest failure to `take`, if there has been one.
extern "C" ROUNDEL_API void roundel_jax_latest_failure(
    void (*take)(roundel_status, const char* message, const char* name, const std::int32_t* ranks,
                 std::size_t rank_count)) {
  if (const auto failure = roundel::xla::copy_latest()) {
    take(failure->status, failure->what(), failure->name.c_str(), failure->ranks.data(),
         failure->ranks.size());
  }
}
