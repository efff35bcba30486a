#pragma once

#include <span>

#include "bindings/python/native/functions.h"
#include "bindings/python/native/record.h"

namespace roundel::python {

struct GradientState;

/// One of the two hooks of a parameter. It is small and points straight to its gradient, because
/// in a step with many small parameters, most of a hook's time goes into cache misses.
struct Hook {
  static std::span<PyMemberDef> members();

  /// Returns null once the gradient is gone.
  [[nodiscard]] Ref find_gradient() const;

  PyObject header;
  /// A `HookState`.
  Slot hooks;
  /// Not a reference, because the parameter would then keep its own hooks alive.
  GradientState* gradient;
  bool is_before;
  bool is_unserializable;
  /// The state and the hooks of the gradient that followed this one in the last backward pass. They
  /// are only prefetched, so they may dangle.
  std::array<const void*, 3> successor;
};

/// The base of `Gradient` in `roundel/torch/_gradient.py`: the part of a gradient's state that
/// every step uses. `roundel/_native.pyi` documents the members. Needs the GIL.
struct GradientState {
  static std::span<PyMemberDef> members();
  static GradientState& from_python(const Module& module, PyObject* object) {
    return to_record<GradientState>(object, module.gradient_type);
  }

  /// Returns `param.grad`, which may be None.
  [[nodiscard]] Ref grad() const;
  /// Remembers `grad` as it is now, for `was_modified`.
  void note_version(PyObject* grad);
  void note_result(PyObject* grad);
  [[nodiscard]] bool was_modified(PyObject* grad) const;
  /// Whether `grad` is the tensor that got the last result, even if that was cleared since.
  [[nodiscard]] bool is_last_result(PyObject* grad) const;
  [[nodiscard]] bool holds_result() const;
  [[nodiscard]] bool awaits_step() const;
  [[nodiscard]] bool is_consumed() const;
  [[nodiscard]] bool is_consumed_by(PyObject* optimizer) const;
  void reset();
  /// From `reset` until the next gradient, `hook_before` has nothing to do, yet calling it is a
  /// sixth of what a small parameter costs. So it is taken off, unless the program has hooks too.
  void detach_hook_before();
  void attach_hook_before();
  void before_clear() const;

  PyObject header;
  // The hooks read only these first members.
  Slot result;
  Slot sent;
  Py_ssize_t bytes;
  bool has_local_part;
  bool is_averaged;
  bool is_compressed;
  bool is_cast_on_cpu;
  bool is_hook_detached;
  /// `hook_before` saw a tensor in `grad`, so backward has added to it.
  bool had_grad;
  bool is_shared;
  bool is_in_bucket;
  Slot param;
  Slot consumed_by;
  Slot base;
  Slot pending;
  Py_ssize_t index;
  Py_ssize_t owner;
  Py_ssize_t passes;
  /// The last pass that `passes` has counted, if it has counted any.
  Py_ssize_t last_pass;
  Py_ssize_t created_in_pass;
  /// Only compared, since the tensor may be gone.
  const void* versioned_tensor;
  std::int64_t version;
  Slot hook_before;
  Slot hook_after;
  Slot tensor_hooks;
  Slot last_result;
};

/// Calls `visit(object)` for each item of a Python iterable.
template <typename Visit>
void for_each_item(PyObject* iterable, Visit visit) {
  const Ref iterator = own(PyObject_GetIter(iterable));
  while (const Ref each{PyIter_Next(iterator.get())}) visit(each.get());
  if (PyErr_Occurred() != nullptr) throw PythonError();
}

inline void append(PyObject* list, PyObject* object) {
  if (PyList_Append(list, object) != 0) throw PythonError();
}

}  // namespace roundel::python
