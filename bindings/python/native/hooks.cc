// The two hooks that PyTorch calls for each parameter in each backward pass. They call Python only
// once for many gradients, or for an unusual one.

#include <algorithm>
#include <cstddef>
#include <vector>

#include "bindings/python/native/gradient_state.h"

namespace roundel::python {
namespace {

/// A hook only notes its gradient, and the rest is done for this many bytes at once.
constexpr Py_ssize_t kBatchBytes = Py_ssize_t{2} << 20;

/// The base of `Hooks` in `roundel/torch/_hooks.py`. `roundel/_native.pyi` documents the members.
struct HookState {
  static std::span<PyMemberDef> members() {
    static std::array table{
        PyMemberDef{"_current_task", T_OBJECT, offsetof(HookState, current_task)},
        PyMemberDef{"_hooked_tasks", T_OBJECT, offsetof(HookState, hooked_tasks)},
        PyMemberDef{"_current_stream", T_OBJECT, offsetof(HookState, current_stream)},
        PyMemberDef{"_streams", T_OBJECT, offsetof(HookState, streams)},
        PyMemberDef{"_arrived", T_OBJECT, offsetof(HookState, arrived)},
        PyMemberDef{"_arrived_bytes", T_PYSSIZET, offsetof(HookState, arrived_bytes)},
        PyMemberDef{"_current_pass", T_PYSSIZET, offsetof(HookState, current_pass)},
        PyMemberDef{}};
    return table;
  }
  static std::span<PyMethodDef> methods() {
    static std::array table{PyMethodDef{}};
    return table;
  }

  PyObject header;
  Slot current_task;
  Slot hooked_tasks;
  Slot current_stream;
  Slot streams;
  Slot arrived;
  Py_ssize_t arrived_bytes;
  Py_ssize_t current_pass;
};

/// The arguments of both hooks. Python binds the first two.
enum HookArgument : std::uint8_t { kHooks, kWeakGradient, kTensor };

Ref call_method(PyObject* object, const char* name, PyObject* argument = nullptr) {
  const Ref method = own(PyObject_GetAttrString(object, name));
  return own(PyObject_CallFunctionObjArgs(method.get(), argument, nullptr));
}

/// Whether backward may add to `param.grad` without any preparation.
bool may_accumulate(const GradientState& gradient) {
  if (gradient.sent.is_set()) return false;
  if (!gradient.has_local_part && !gradient.result.is_set()) return true;  // As after zero_grad().
  if (gradient.base.is_set()) return false;
  const Ref grad = gradient.grad();
  if (gradient.has_local_part) return grad.get() != Py_None && !gradient.was_modified(grad.get());
  return grad.get() == Py_None && gradient.is_consumed();
}

void hook_end_of_backward(HookState& hooks) {
  const Ref task = own(PyObject_CallNoArgs(hooks.current_task.get()));
  const int is_hooked = PySet_Contains(hooks.hooked_tasks.get(), task.get());
  if (is_hooked < 0) throw PythonError();
  if (is_hooked == 0) call_method(&hooks.header, "_hook_end_of_backward");
}

void note_stream(HookState& hooks, PyObject* param) {
  static const Attribute is_cuda("is_cuda");
  static const Attribute get_device("get_device");
  if (is_cuda.of(param).get() != Py_True) return;
  const Ref gpu = own(PyObject_CallNoArgs(get_device.of(param).get()));
  const Ref stream =
      own(PyObject_CallFunctionObjArgs(hooks.current_stream.get(), gpu.get(), nullptr));
  if (PySet_Add(hooks.streams.get(), stream.get()) != 0) throw PythonError();
}

/// The accumulation window of one optimizer.
struct Window {
  Py_ssize_t owner = 0;
  std::int64_t passes = 1;
  bool is_paused = false;
};

/// Returns the window of the optimizer that decides when to reduce the gradient, or null.
const Window* find_window(HookState& hooks, GradientState& gradient, std::vector<Window>& known) {
  const auto found = std::ranges::find(known, gradient.owner, &Window::owner);
  if (found != known.end()) return &*found;
  const Ref window = call_method(&hooks.header, "_window_of", &gradient.header);
  if (window.get() == Py_None) return nullptr;
  known.push_back({.owner = gradient.owner,
                   .passes = to_int64(item(window.get(), 0), "backward_passes_per_step"),
                   .is_paused = item(window.get(), 1) == Py_True});
  return &known.back();
}

}  // namespace

Ref make_hooks_type() {
  return RecordType<HookState>::make("roundel._native.HookState");
}

Ref hooks_before_accumulate(Module& module, Arguments arguments) {
  const Ref gradient = own(PyObject_CallNoArgs(arguments[kWeakGradient]));
  if (gradient.get() != Py_None &&
      !may_accumulate(GradientState::from_python(module, gradient.get()))) {
    call_method(arguments[kHooks], "_before_accumulating_again", gradient.get());
  }
  return share(Py_None);
}

Ref hooks_after_accumulate(Module& module, Arguments arguments) {
  auto& hooks = to_record<HookState>(arguments[kHooks], module.hooks_type);
  const Ref gradient = own(PyObject_CallNoArgs(arguments[kWeakGradient]));
  if (gradient.get() == Py_None) return share(Py_None);
  hook_end_of_backward(hooks);
  note_stream(hooks, arguments[kTensor]);
  append(hooks.arrived.get(), arguments[kWeakGradient]);
  hooks.arrived_bytes += GradientState::from_python(module, gradient.get()).bytes;
  if (hooks.arrived_bytes >= kBatchBytes) call_method(&hooks.header, "_offer_arrived");
  return share(Py_None);
}

Ref hooks_count_arrived(Module& module, Arguments arguments) {
  auto& hooks = to_record<HookState>(arguments[0], module.hooks_type);
  const Ref arrived = share(hooks.arrived.get());
  hooks.arrived.set(own(PyList_New(0)));

  std::vector<Window> windows;
  std::vector<Py_ssize_t> final_owners;
  for_each_item(arrived.get(), [&](PyObject* reference) {
    const Ref object = own(PyObject_CallNoArgs(reference));
    if (object.get() == Py_None) return;
    GradientState& gradient = GradientState::from_python(module, object.get());
    const Ref grad = gradient.grad();
    if (grad.get() == Py_None || gradient.sent.is_set()) return;
    const Window* const window = find_window(hooks, gradient, windows);
    if (window == nullptr) return;

    gradient.has_local_part = true;
    gradient.note_version(grad.get());
    if (gradient.passes == 0 || gradient.last_pass != hooks.current_pass) ++gradient.passes;
    gradient.last_pass = hooks.current_pass;
    if (gradient.passes < window->passes || window->is_paused) return;
    append(arguments[1], object.get());
    if (std::ranges::count(final_owners, gradient.owner) == 0) {
      final_owners.push_back(gradient.owner);
    }
  });
  return integer_tuple<Py_ssize_t>(final_owners);
}

}  // namespace roundel::python
