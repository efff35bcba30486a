// A native wrapper for the Python functions that programs call thousands of times per step. It
// sends common calls straight to the runtime, and forwards all other calls to the wrapped function.

// clang-format off: structmember.h needs Python.h.
#include <Python.h>
#include <structmember.h>
// clang-format on

#include <algorithm>
#include <array>
#include <cstddef>

#include "bindings/python/native/functions.h"
#include "bindings/python/native/later_abi.h"

namespace roundel::python {
namespace {

constexpr std::size_t kMaxParameters = 8;

/// One entry for each parameter of the wrapped function, or null where a value is missing.
using ParameterValues = std::array<PyObject*, kMaxParameters>;

struct FastPath {
  PyObject header;
  PyObject* (*vectorcall)(PyObject*, PyObject* const*, std::size_t, PyObject*);
  /// A tuple that keeps `function`, `framework`, `names` and `defaults` alive.
  PyObject* owned;
  PyObject* attributes;
  PyObject* weak_references;

  /// Returns null if the call needs the wrapped function.
  Ref (*handler)(const FastPath&, const ParameterValues&);
  Module* module;
  PyObject* function;
  PyObject* framework;
  std::size_t parameters;
  ParameterValues names;
  ParameterValues defaults;
};

FastPath& fast_path_of(PyObject* object) {
  return *reinterpret_cast<FastPath*>(object);
}

Ref integer(std::int32_t value) {
  return own(PyLong_FromLong(value));
}

/// Runs an in-place collective on the global set. A null `timeout` selects the asynchronous form.
Ref in_place(const FastPath& self, std::int32_t collective, PyObject* tensor, PyObject* name,
             PyObject* details, PyObject* timeout) {
  const Ref code = integer(collective);
  const Ref set = integer(ROUNDEL_GLOBAL_PROCESS_SET);
  const Ref inputs = own(PyTuple_Pack(1, tensor));
  std::array arguments{self.framework, code.get(), name,    set.get(),
                       inputs.get(),   Py_None,    details, timeout};
  if (timeout != nullptr) return share(item(run(*self.module, arguments).get(), 0));
  arguments.back() = Py_None;
  return submit(*self.module, arguments);
}

/// A blocking allreduce of a tensor in host memory needs no `PendingOp`, nor the tuples from which
/// `run` builds one. Returns null for a tensor on a GPU.
Ref run_on_host(const FastPath& self, const ParameterValues& bound) {
  const auto [tensor, average, name, op, prescale, postscale, set, timeout] = bound;
  roundel_request request = ROUNDEL_REQUEST_INIT;
  request.collective = ROUNDEL_ALLREDUCE;
  request.name = to_text(name, "name");
  request.op = op == Py_None ? ROUNDEL_AVERAGE : to_int32(op, "op");
  request.prescale = to_double(prescale, "prescale_factor");
  request.postscale = to_double(postscale, "postscale_factor");
  const Framework& framework = Framework::from_python(self.framework);
  Tensors tensors;
  framework.describe(tensor, /*to_be_overwritten=*/true, tensors);
  if (tensors.gpu()) return nullptr;
  const Ref memory = framework.memory_of(tensor);
  request.inputs = tensors.finish().data();
  request.count = 1;
  const double seconds = to_timeout(timeout);
  check(without_gil([&] { return roundel_run(&request, seconds); }));
  framework.mark_overwritten(own(PyTuple_Pack(1, tensor)).get());
  return share(tensor);
}

Ref allreduce_in_place(const FastPath& self, const ParameterValues& bound) {
  const auto [tensor, average, name, op, prescale, postscale, set, timeout] = bound;
  constexpr std::size_t kSet = 6;
  if (average != Py_None || set != self.defaults[kSet]) return nullptr;
  if (timeout != nullptr) {
    if (Ref result = run_on_host(self, bound)) return result;
  }
  const Ref given_op = op == Py_None ? integer(ROUNDEL_AVERAGE) : share(op);
  const Ref details = own(PyTuple_Pack(3, given_op.get(), prescale, postscale));
  return in_place(self, ROUNDEL_ALLREDUCE, tensor, name, details.get(), timeout);
}

Ref broadcast_in_place(const FastPath& self, const ParameterValues& bound) {
  enum : std::uint8_t { kTensor, kRoot, kName, kSet, kTimeout };
  if (bound[kSet] != self.defaults[kSet]) return nullptr;
  return in_place(self, ROUNDEL_BROADCAST, bound[kTensor], bound[kName], bound[kRoot],
                  bound[kTimeout]);
}

Ref synchronize(const FastPath& self, const ParameterValues& bound) {
  return wait(*self.module, std::span(bound).first(2));
}

/// Matches arguments to parameters. Returns false if Python would reject the call, or if a keyword
/// is not interned, since names are compared by address.
bool bind(const FastPath& self, PyObject* const* values, std::size_t positional, PyObject* keywords,
          ParameterValues& bound) {
  if (positional > self.parameters) return false;
  bound = self.defaults;
  std::copy_n(values, positional, bound.begin());
  const auto remaining = std::span(self.names).subspan(positional);
  for (Py_ssize_t i = 0, count = keywords == nullptr ? 0 : length(keywords); i < count; ++i) {
    const auto found = std::ranges::find(remaining, item(keywords, i));
    if (found == remaining.end()) return false;
    bound.at(positional + static_cast<std::size_t>(found - remaining.begin())) =
        values[positional + static_cast<std::size_t>(i)];
  }
  return std::ranges::count(std::span(bound).first(self.parameters), nullptr) == 0;
}

Ref call_function(const FastPath& self, PyObject* const* values, std::size_t positional,
                  PyObject* keywords) {
  const Ref arguments = make_tuple(positional, [&](std::size_t i) { return share(values[i]); });
  const Ref named = own(PyDict_New());
  for (Py_ssize_t i = 0, count = keywords == nullptr ? 0 : length(keywords); i < count; ++i) {
    PyObject* const value = values[positional + static_cast<std::size_t>(i)];
    if (PyDict_SetItem(named.get(), item(keywords, i), value) != 0) throw PythonError();
  }
  return own(PyObject_Call(self.function, arguments.get(), named.get()));
}

PyObject* vectorcall(PyObject* object, PyObject* const* values, std::size_t count,
                     PyObject* keywords) {
  return translated([&] {
    const FastPath& self = fast_path_of(object);
    const std::size_t positional = count & ~later_abi::kVectorcallOffsetFlag;
    ParameterValues bound;
    Ref result =
        bind(self, values, positional, keywords, bound) ? self.handler(self, bound) : nullptr;
    return result ? std::move(result) : call_function(self, values, positional, keywords);
  });
}

PyObject* call_with_tuple(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return PyObject_Call(fast_path_of(self).function, arguments, keywords);
}

PyObject* represent(PyObject* self) {
  return PyObject_Repr(fast_path_of(self).function);
}

/// Having `__get__` makes `inspect` and `help` treat the wrapper as a function.
PyObject* as_attribute(PyObject* self, PyObject* /*instance*/, PyObject* /*owner*/) {
  return share(self).release();
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(fast_path_of(self).owned);
  Py_VISIT(fast_path_of(self).attributes);
  return 0;
}

void deallocate(PyObject* self) {
  PyObject_GC_UnTrack(self);
  PyObject_ClearWeakRefs(self);
  const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(self)));
  const Ref owned(fast_path_of(self).owned);
  const Ref attributes(fast_path_of(self).attributes);
  PyObject_GC_Del(self);
}

auto handler_for(PyObject* collective) {
  if (collective == Py_None) return &synchronize;
  const bool reduces = to_int32(collective, "the collective") == ROUNDEL_ALLREDUCE;
  return reduces ? &allreduce_in_place : &broadcast_in_place;
}

}  // namespace

Ref make_fast_path_type() {
  static std::array members{
      PyMemberDef{"__vectorcalloffset__", T_PYSSIZET, offsetof(FastPath, vectorcall), READONLY},
      PyMemberDef{"__dictoffset__", T_PYSSIZET, offsetof(FastPath, attributes), READONLY},
      PyMemberDef{"__dict__", T_OBJECT, offsetof(FastPath, attributes), READONLY},
      PyMemberDef{"__weaklistoffset__", T_PYSSIZET, offsetof(FastPath, weak_references), READONLY},
      PyMemberDef{}};
  std::array slots{PyType_Slot{Py_tp_call, reinterpret_cast<void*>(&call_with_tuple)},
                   PyType_Slot{Py_tp_repr, reinterpret_cast<void*>(&represent)},
                   PyType_Slot{Py_tp_descr_get, reinterpret_cast<void*>(&as_attribute)},
                   PyType_Slot{Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
                   PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(&deallocate)},
                   PyType_Slot{Py_tp_members, members.data()},
                   PyType_Slot{}};
  PyType_Spec spec{.name = "roundel._native.FastPath",
                   .basicsize = sizeof(FastPath),
                   .itemsize = 0,
                   .flags = later_abi::kDisallowInstantiation | later_abi::kImmutableType |
                            Py_TPFLAGS_HAVE_GC | later_abi::kHasVectorcall,
                   .slots = slots.data()};
  return own(PyType_FromSpec(&spec));
}

Ref fast_path(Module& module, Arguments arguments) {
  enum : std::uint8_t { kFunction, kFramework, kCollective, kNames, kDefaults };
  auto* const type = reinterpret_cast<PyTypeObject*>(module.fast_path_type.get());
  Ref object = own(PyType_GenericAlloc(type, 0));
  FastPath& self = fast_path_of(object.get());
  self.vectorcall = &vectorcall;
  self.owned =
      make_tuple(arguments.size(), [&](std::size_t i) { return share(arguments[i]); }).release();
  self.attributes = own(PyDict_New()).release();
  self.module = &module;
  self.function = arguments[kFunction];
  self.framework = arguments[kFramework];
  self.handler = handler_for(arguments[kCollective]);

  const Py_ssize_t parameters = length(arguments[kNames]);
  const Py_ssize_t required = parameters - length(arguments[kDefaults]);
  for (Py_ssize_t i = 0; i < parameters; ++i, ++self.parameters) {
    self.names.at(self.parameters) = item(arguments[kNames], i);
    if (i >= required) self.defaults.at(self.parameters) = item(arguments[kDefaults], i - required);
  }
  return object;
}

}  // namespace roundel::python
