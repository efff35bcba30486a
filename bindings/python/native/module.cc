#include <array>

#include "bindings/python/native/functions.h"

namespace roundel::python {
namespace {

Module*& state_of(PyObject* module) {
  return *static_cast<Module**>(PyModule_GetState(module));
}

template <Function* kFunction, Py_ssize_t kCount>
PyObject* call(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  if (count != kCount) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", kCount);
  return translated([&] { return kFunction(*state_of(module), {arguments, kCount}); });
}

template <Function* kFunction, Py_ssize_t kCount>
PyMethodDef method(const char* name) {
  auto* const erased = reinterpret_cast<void (*)()>(&call<kFunction, kCount>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

int fill_module(PyObject* module) {
  // Never freed: the runtime may use what it holds until after the interpreter has gone.
  const Ref result(translated([&] {
    state_of(module) = new Module();
    return share(Py_None);
  }));
  return result ? 0 : -1;
}

PyObject* define_module() {
  static std::array methods{method<version, 0>("version"),
                            method<mpi_built, 0>("mpi_built"),
                            method<nccl_built, 0>("nccl_built"),
                            method<init, 3>("init"),
                            method<shutdown, 1>("shutdown"),
                            method<is_initialized, 0>("is_initialized"),
                            method<info, 0>("info"),
                            method<abort, 1>("abort"),
                            method<reset, 1>("reset"),
                            method<join, 2>("join"),
                            method<add_process_set, 1>("add_process_set"),
                            method<remove_process_set, 1>("remove_process_set"),
                            method<switch_timeline, 1>("switch_timeline"),
                            method<report, 0>("report"),
                            method<address, 1>("address"),
                            method<framework, 1>("framework"),
                            method<run, 8>("run"),
                            method<submit, 8>("submit"),
                            method<wait, 2>("wait"),
                            method<poll, 1>("poll"),
                            method<shortcut, 5>("shortcut"),
                            method<store_set, 2>("store_set"),
                            method<store_get, 2>("store_get"),
                            method<store_delete, 1>("store_delete"),
                            method<store_add, 2>("store_add"),
                            method<store_compare_set, 3>("store_compare_set"),
                            PyMethodDef{}};
  static std::array slots{PyModuleDef_Slot{Py_mod_exec, reinterpret_cast<void*>(&fill_module)},
                          PyModuleDef_Slot{}};
  static PyModuleDef definition{.m_base = PyModuleDef_HEAD_INIT,
                                .m_name = "roundel._native",
                                .m_doc = "Roundel's C API. Private.",
                                .m_size = sizeof(Module*),
                                .m_methods = methods.data(),
                                .m_slots = slots.data()};
  return PyModuleDef_Init(&definition);
}

}  // namespace
}  // namespace roundel::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python's choice.
PyMODINIT_FUNC PyInit__native() {
  return roundel::python::define_module();
}
