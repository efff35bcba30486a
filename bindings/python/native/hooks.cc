// The two hooks that PyTorch calls for each parameter in each backward pass. They call Python only
// once for many gradients, or for an unusual one.

#include <algorithm>
#include <cstddef>
#include <utility>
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
        PyMemberDef{"_use_count", T_OBJECT, offsetof(HookState, use_count)},
        PyMemberDef{"_arrived", T_OBJECT, offsetof(HookState, arrived)},
        PyMemberDef{"_arrived_bytes", T_PYSSIZET, offsetof(HookState, arrived_bytes)},
        PyMemberDef{"_current_pass", T_PYSSIZET, offsetof(HookState, current_pass)},
        PyMemberDef{}};
    return table;
  }

  PyObject header;
  Slot current_task;
  Slot hooked_tasks;
  Slot current_stream;
  Slot streams;
  Slot use_count;
  Slot arrived;
  Py_ssize_t arrived_bytes;
  Py_ssize_t current_pass;
};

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

/// Returns false if the running backward pass cannot call back when it ends.
bool hook_end_of_backward(HookState& hooks) {
  const Ref task = own(call_without_arguments(hooks.current_task.get()));
  const int is_hooked = PySet_Contains(hooks.hooked_tasks.get(), task.get());
  if (is_hooked < 0) throw PythonError();
  return is_hooked != 0 || call_method(&hooks.header, "_hook_end_of_backward").get() == Py_True;
}

/// Whether another tensor has the same storage.
bool shares_storage(const HookState& hooks, PyObject* grad) {
  static const Attribute untyped_storage("untyped_storage");
  static const Attribute address("_cdata");
  const Ref storage(call_without_arguments(untyped_storage.of(grad).get()));
  if (!storage) {  // A sparse tensor has none, and is not reduced in place.
    PyErr_Clear();
    return false;
  }
  const Ref count = own(PyObject_CallFunctionObjArgs(hooks.use_count.get(),
                                                     address.of(storage.get()).get(), nullptr));
  return to_int64(count.get(), "a use count") > 2;  // `grad` and `storage` are two users.
}

/// Backward may store a gradient whose memory or version counter also belongs to another gradient,
/// or to a tensor that it has yet to read. This replaces such a gradient, and returns the new one.
/// A tensor of the program's stays, and is marked as shared.
Ref settle_ownership(HookState& hooks, GradientState& gradient, Ref grad) {
  static const Attribute base("_base");
  const bool had_grad = std::exchange(gradient.had_grad, false);
  gradient.is_shared = false;
  gradient.is_in_bucket = gradient.is_in_bucket && gradient.is_last_result(grad.get());
  if (gradient.is_in_bucket || !shares_storage(hooks, grad.get())) return grad;
  gradient.is_shared =
      had_grad || gradient.is_last_result(grad.get()) || base.of(grad.get()).get() != Py_None;
  if (gradient.is_shared) return grad;
  return call_method(&hooks.header, "_replace_by_copy", &gradient.header);
}

void note_stream(HookState& hooks, PyObject* param) {
  static const Attribute is_cuda("is_cuda");
  static const Attribute get_device("get_device");
  if (!hooks.current_stream.is_set() || is_cuda.of(param).get() != Py_True) return;
  const Ref gpu = own(call_without_arguments(get_device.of(param).get()));
  const Ref stream =
      own(PyObject_CallFunctionObjArgs(hooks.current_stream.get(), gpu.get(), nullptr));
  if (PySet_Add(hooks.streams.get(), stream.get()) != 0) throw PythonError();
}

void prefetch_successor(const Hook& hook) {
  constexpr std::size_t kLineBytes = 64;
  for (const void* const object : hook.successor) {
    if (object == nullptr) return;
    __builtin_prefetch(object);
    __builtin_prefetch(static_cast<const std::byte*>(object) + kLineBytes);
  }
}

void note_arrival(HookState& hooks, Hook& hook, PyObject* param) {
  const GradientState& gradient = *hook.gradient;
  const bool has_end = hook_end_of_backward(hooks);
  note_stream(hooks, param);
  const bool is_due = has_end && hooks.arrived_bytes + gradient.bytes >= kBatchBytes;
  // Backward may hold a new gradient until this hook returns. Then only the next hook can see
  // whether something else holds it too.
  const bool must_wait =
      is_due && !gradient.is_in_bucket && shares_storage(hooks, gradient.grad().get());
  if (must_wait) call_method(&hooks.header, "_offer_arrived");
  append(hooks.arrived.get(), &hook.header);
  hooks.arrived_bytes += gradient.bytes;
  if (is_due && !must_wait) call_method(&hooks.header, "_offer_arrived");
  if (!has_end) call_method(&hooks.header, "_leave_for_step");
}

PyObject* call_hook(PyObject* self, PyObject* arguments, PyObject* /*keywords*/) {
  return translated([&] {
    Hook& hook = *reinterpret_cast<Hook*>(self);
    const Ref object = hook.find_gradient();
    if (!object) return share(Py_None);
    auto& gradient = *reinterpret_cast<GradientState*>(object.get());
    auto& hooks = *reinterpret_cast<HookState*>(hook.hooks.get());
    if (!hook.is_before) {
      prefetch_successor(hook);
      note_arrival(hooks, hook, item(arguments, 0));
      return share(Py_None);
    }
    if (!may_accumulate(gradient)) {
      call_method(&hooks.header, "_before_accumulating_again", object.get());
    }
    gradient.had_grad = gradient.grad().get() != Py_None;
    return share(Py_None);
  });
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

std::span<PyMemberDef> Hook::members() {
  static std::array table{
      PyMemberDef{"hooks", T_OBJECT, offsetof(Hook, hooks), READONLY},
      // Without this, PyTorch warns when the parameter is saved.
      PyMemberDef{"__torch_unserializable__", T_BOOL, offsetof(Hook, is_unserializable)},
      PyMemberDef{}};
  return table;
}

Ref Hook::find_gradient() const {
  // Python runs an object's finalizers, and so other threads, before it clears the object.
  const bool is_alive = gradient != nullptr && Py_REFCNT(&gradient->header) != 0 && hooks.is_set();
  return is_alive ? share(&gradient->header) : nullptr;
}

Ref make_hook_type() {
  return RecordType<Hook>::make("roundel._native.Hook",
                                {Py_tp_call, reinterpret_cast<void*>(&call_hook)});
}

Ref make_hook_state_type() {
  return RecordType<HookState>::make("roundel._native.HookState");
}

Ref hooks_make(Module& module, Arguments arguments) {
  auto& hooks = to_record<HookState>(arguments[0], module.hook_state_type);
  GradientState& gradient = GradientState::from_python(module, arguments[1]);
  gradient.before_clear();
  for (Slot* const slot : {&gradient.hook_before, &gradient.hook_after}) {
    slot->set(own(call_without_arguments(module.hook_type.get())));
    auto& hook = to_record<Hook>(slot->get(), module.hook_type);
    hook.hooks.set(share(&hooks.header));
    hook.gradient = &gradient;
    hook.is_before = slot == &gradient.hook_before;
  }
  return share(Py_None);
}

Ref hooks_count_arrived(Module& module, Arguments arguments) {
  auto& hooks = to_record<HookState>(arguments[0], module.hook_state_type);
  const Ref arrived = share(hooks.arrived.get());
  hooks.arrived.set(own(PyList_New(0)));

  std::vector<Window> windows;
  std::vector<Py_ssize_t> final_owners;
  Hook* previous = nullptr;
  for_each_item(arrived.get(), [&](PyObject* each) {
    auto& hook = to_record<Hook>(each, module.hook_type);
    const Ref object = hook.find_gradient();
    if (!object) return;
    GradientState& gradient = *hook.gradient;
    if (previous != nullptr) previous->successor = {&gradient, gradient.hook_before.get(), &hook};
    previous = &hook;
    gradient.attach_hook_before();
    Ref grad = gradient.grad();
    if (grad.get() == Py_None || gradient.sent.is_set()) return;
    const Window* const window = find_window(hooks, gradient, windows);
    if (window == nullptr) return;

    grad = settle_ownership(hooks, gradient, std::move(grad));
    gradient.has_local_part = true;
    gradient.note_version(grad.get());
    if (gradient.version == 0) gradient.created_in_pass = hooks.current_pass;
    if (gradient.passes == 0 || gradient.last_pass != hooks.current_pass) ++gradient.passes;
    gradient.last_pass = hooks.current_pass;
    if (gradient.passes < window->passes || window->is_paused) return;
    // Backward may still write to a shared buffer, so that waits for the end of the pass.
    if (!gradient.is_shared) append(arguments[1], object.get());
    if (std::ranges::count(final_owners, gradient.owner) == 0) {
      final_owners.push_back(gradient.owner);
    }
  });
  return integer_tuple<Py_ssize_t>(final_owners);
}

}  // namespace roundel::python
