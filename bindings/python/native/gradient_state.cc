// The loops that each step of a PyTorch optimizer runs over all gradients. In Python they cost
// several times as much as the reduction of a small gradient. They handle dense gradients that are
// reduced in place, and return the others to Python.

#include "bindings/python/native/gradient_state.h"

#include <cstddef>
#include <functional>

namespace roundel::python {
namespace {

GradientState& gradient_of(PyObject* self) {
  return *reinterpret_cast<GradientState*>(self);
}

std::int64_t version_of(PyObject* tensor) {
  static const Attribute version("_version");
  static const Attribute is_inference("is_inference");
  if (const Ref found = version.find(tensor)) return to_int64(found.get(), "a tensor's version");
  // A tensor from inference mode has no version. For any other, this raises the error again.
  if (own(call_without_arguments(is_inference.of(tensor).get())).get() == Py_True) return 0;
  return to_int64(version.of(tensor).get(), "a tensor's version");
}

const Attribute& backward_hooks() {
  static const Attribute attribute("_backward_hooks");
  return attribute;
}

bool is_dense_without_graph(PyObject* grad) {
  static const Attribute is_sparse("is_sparse");
  static const Attribute requires_grad("requires_grad");
  return is_sparse.of(grad).get() == Py_False && requires_grad.of(grad).get() == Py_False;
}

bool needs_compressor(const GradientState& state, PyObject* grad) {
  static const Attribute is_cpu("is_cpu");
  return state.is_compressed && (!state.is_cast_on_cpu || is_cpu.of(grad).get() != Py_True);
}

/// Returns the list of those `gradients` for which `select(state)` is true.
template <typename Select>
Ref filter(const Module& module, PyObject* gradients, Select select) {
  Ref selected = own(PyList_New(0));
  for_each_item(gradients, [&](PyObject* each) {
    if (select(GradientState::from_python(module, each))) append(selected.get(), each);
  });
  return selected;
}

template <auto kTest>
PyObject* predicate(PyObject* self, PyObject* /*no_argument*/) {
  return translated(
      [&] { return share(std::invoke(kTest, gradient_of(self)) ? Py_True : Py_False); });
}

bool has_modified_grad(const GradientState& state) {
  return state.was_modified(state.grad().get());
}

PyObject* note_result_method(PyObject* self, PyObject* grad) {
  return translated([&] {
    gradient_of(self).note_result(grad);
    return share(Py_None);
  });
}

}  // namespace

std::span<PyMemberDef> GradientState::members() {
  static std::array table{
      PyMemberDef{"param", T_OBJECT, offsetof(GradientState, param)},
      PyMemberDef{"result", T_OBJECT, offsetof(GradientState, result), READONLY},
      PyMemberDef{"consumed_by", T_OBJECT, offsetof(GradientState, consumed_by)},
      PyMemberDef{"base", T_OBJECT, offsetof(GradientState, base)},
      PyMemberDef{"sent", T_OBJECT, offsetof(GradientState, sent)},
      PyMemberDef{"pending", T_OBJECT, offsetof(GradientState, pending)},
      PyMemberDef{"index", T_PYSSIZET, offsetof(GradientState, index)},
      PyMemberDef{"bytes", T_PYSSIZET, offsetof(GradientState, bytes)},
      PyMemberDef{"owner", T_PYSSIZET, offsetof(GradientState, owner)},
      PyMemberDef{"created_in_pass", T_PYSSIZET, offsetof(GradientState, created_in_pass)},
      PyMemberDef{"has_local_part", T_BOOL, offsetof(GradientState, has_local_part)},
      PyMemberDef{"is_shared", T_BOOL, offsetof(GradientState, is_shared), READONLY},
      PyMemberDef{"is_in_bucket", T_BOOL, offsetof(GradientState, is_in_bucket)},
      PyMemberDef{"is_averaged", T_BOOL, offsetof(GradientState, is_averaged)},
      PyMemberDef{"is_compressed", T_BOOL, offsetof(GradientState, is_compressed)},
      PyMemberDef{"is_cast_on_cpu", T_BOOL, offsetof(GradientState, is_cast_on_cpu)},
      PyMemberDef{"hook_before", T_OBJECT, offsetof(GradientState, hook_before), READONLY},
      PyMemberDef{"hook_after", T_OBJECT, offsetof(GradientState, hook_after), READONLY},
      PyMemberDef{"tensor_hooks", T_OBJECT, offsetof(GradientState, tensor_hooks)},
      PyMemberDef{}};
  return table;
}

Ref GradientState::grad() const {
  static const Attribute attribute("grad");
  return attribute.of(param.get());
}

void GradientState::note_version(PyObject* grad) {
  version = version_of(grad);
  versioned_tensor = grad;
}

void GradientState::note_result(PyObject* grad) {
  attach_hook_before();
  consumed_by.set(nullptr);
  if (grad == Py_None) return result.set(nullptr);
  result.set(own(PyWeakref_NewRef(grad, nullptr)));
  last_result.set(share(result.get()));
  note_version(grad);
}

bool GradientState::is_last_result(PyObject* grad) const {
  return last_result.is_set() && own(call_without_arguments(last_result.get())).get() == grad;
}

bool GradientState::was_modified(PyObject* grad) const {
  return grad != Py_None && (grad != versioned_tensor || version_of(grad) != version);
}

/// A tensor that the program substituted may be local, or derived from the result. Averaging again
/// is correct for both, but summing again is not, so other ops treat it as reduced.
bool GradientState::holds_result() const {
  if (!result.is_set()) return false;
  if (!is_averaged && !is_consumed()) return true;
  const Ref reduced = own(call_without_arguments(result.get()));
  return reduced == grad();
}

bool GradientState::awaits_step() const {
  return result.is_set() && !is_consumed() && !sent.is_set();
}

bool GradientState::is_consumed() const {
  return consumed_by.is_set();
}

bool GradientState::is_consumed_by(PyObject* optimizer) const {
  if (!is_consumed()) return false;
  const int found = PySequence_Contains(consumed_by.get(), optimizer);
  if (found < 0) throw PythonError();
  return found != 0;
}

void GradientState::reset() {
  passes = 0;
  has_local_part = false;
  consumed_by.set(nullptr);
  result.set(nullptr);
  base.set(nullptr);
}

void GradientState::detach_hook_before() {
  if (is_hook_detached || !tensor_hooks.is_set() || sent.is_set()) return;
  // Only this hook can tell the program's own buffer from a tensor that backward has made.
  if (is_shared || versioned_tensor == nullptr) return;
  const Ref hooks = backward_hooks().of(param.get());
  if (hooks.get() != tensor_hooks.get() || PyDict_Size(hooks.get()) != 1) return;
  // PyTorch takes the GIL and wraps the gradient even for an empty dict.
  backward_hooks().set(param.get(), Py_None);
  is_hook_detached = true;
}

void GradientState::attach_hook_before() {
  if (!is_hook_detached) return;
  if (backward_hooks().of(param.get()).get() == Py_None) {
    backward_hooks().set(param.get(), tensor_hooks.get());
  } else {
    // The program has added a hook meanwhile. It may do so in every step, so stay attached.
    tensor_hooks.set(nullptr);
    own(PyObject_CallMethod(&header, "register", "sO", "register_hook", hook_before.get()));
  }
  is_hook_detached = false;
}

void GradientState::before_clear() const {
  for (const Slot& hook : {hook_before, hook_after}) {
    if (hook.is_set()) reinterpret_cast<Hook*>(hook.get())->gradient = nullptr;
  }
}

Ref make_gradient_type() {
  static std::array methods{
      PyMethodDef{"was_modified", &predicate<&has_modified_grad>, METH_NOARGS},
      PyMethodDef{"holds_result", &predicate<&GradientState::holds_result>, METH_NOARGS},
      PyMethodDef{"awaits_step", &predicate<&GradientState::awaits_step>, METH_NOARGS},
      PyMethodDef{"note_result", &note_result_method, METH_O}, PyMethodDef{}};
  return RecordType<GradientState>::make("roundel._native.GradientState",
                                         {Py_tp_methods, methods.data()});
}

Ref are_identical(Module& /*module*/, Arguments arguments) {
  PyObject* const expected = arguments[1];
  const Py_ssize_t count = length(expected);
  Py_ssize_t position = 0;
  bool is_same = true;
  for_each_item(arguments[0], [&](PyObject* part) {
    // Borrowing the items leaves their memory untouched, which saves a cache miss for each.
    const Ref list = PyList_Check(part) != 0 ? share(part) : own(PySequence_List(part));
    for (Py_ssize_t i = 0, size = PyList_Size(list.get()); is_same && i < size; ++i) {
      is_same = position < count && PyList_GetItem(list.get(), i) == item(expected, position);
      ++position;
    }
  });
  return share(is_same && position == count ? Py_True : Py_False);
}

Ref gradients_end_window(Module& module, Arguments arguments) {
  return filter(module, arguments[0], [optimizer = arguments[1]](GradientState& each) {
    each.passes = 0;
    return each.has_local_part || each.is_consumed_by(optimizer) || !each.holds_result();
  });
}

Ref gradients_begin_send(Module& module, Arguments arguments) {
  PyObject* const offered = arguments[1];
  const Ref indices = own(PyList_New(0));
  const Ref foreign = own(PyList_New(0));
  const Ref tensors = own(PyList_New(0));
  const Ref others = filter(module, arguments[0], [&](GradientState& each) {
    if (each.sent.is_set()) return false;
    Ref grad = each.grad();
    if (grad.get() == Py_None) return each.has_local_part || each.awaits_step();
    if (arguments[2] != Py_True && (each.is_shared || !each.has_local_part)) {
      append(foreign.get(), &each.header);
      return false;
    }
    if (needs_compressor(each, grad.get()) || each.base.is_set() ||
        !is_dense_without_graph(grad.get())) {
      return true;
    }
    append(offered, &each.header);
    append(indices.get(), own(PyLong_FromSsize_t(each.index)).get());
    append(tensors.get(), grad.get());
    each.has_local_part = false;
    each.sent.set(std::move(grad));
    return false;
  });
  return own(PyTuple_Pack(4, own(PyList_AsTuple(indices.get())).get(),
                          own(PyList_AsTuple(tensors.get())).get(), others.get(), foreign.get()));
}

Ref gradients_end_send(Module& module, Arguments arguments) {
  return filter(module, arguments[0], [](GradientState& each) {
    const Ref grad = each.grad();
    if (each.pending.is_set() || grad.get() != each.sent.get()) return true;
    each.note_result(grad.get());
    each.sent.set(nullptr);
    return false;
  });
}

Ref gradients_modified(Module& module, Arguments arguments) {
  return filter(module, arguments[0], [](const GradientState& each) {
    const Ref grad = each.grad();
    return grad.get() == Py_None || each.was_modified(grad.get());
  });
}

Ref gradients_consume(Module& module, Arguments arguments) {
  PyObject* const optimizer = arguments[1];
  const Ref alone = own(PyTuple_Pack(1, optimizer));
  for_each_item(arguments[0], [&](PyObject* object) {
    GradientState& each = GradientState::from_python(module, object);
    if (each.is_consumed_by(optimizer)) return;
    each.consumed_by.set(each.is_consumed()
                             ? own(PySequence_Concat(each.consumed_by.get(), alone.get()))
                             : share(alone.get()));
  });
  return share(Py_None);
}

Ref gradients_reset(Module& module, Arguments arguments) {
  bool has_discarded = false;
  for_each_item(arguments[0], [&](PyObject* object) {
    GradientState& each = GradientState::from_python(module, object);
    has_discarded |= each.result.is_set() && !each.is_consumed();
    each.reset();
  });
  return share(has_discarded ? Py_True : Py_False);
}

Ref gradients_detach_hooks(Module& module, Arguments arguments) {
  for_each_item(arguments[0], [&](PyObject* each) {
    GradientState::from_python(module, each).detach_hook_before();
  });
  return share(Py_None);
}

}  // namespace roundel::python
