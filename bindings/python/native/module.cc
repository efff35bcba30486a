#include <array>
#include <utility>

#include "bindings/python/native/functions.h"
#include "bindings/python/native/later_abi.h"

namespace roundel::python {
namespace {

using Constant = std::pair<const char*, std::int32_t>;

// clang-format off
constexpr auto kConstants = std::to_array<Constant>({
    {"INVALID_ARGUMENT", ROUNDEL_INVALID_ARGUMENT}, {"MISMATCH", ROUNDEL_MISMATCH},
    {"DEADLOCK", ROUNDEL_DEADLOCK}, {"TIMEOUT", ROUNDEL_TIMEOUT},
    {"ABORTED", ROUNDEL_ABORTED}, {"PEER_LOST", ROUNDEL_PEER_LOST},
    {"NOT_FINITE", ROUNDEL_NOT_FINITE}, {"GUARD_PERIOD", ROUNDEL_GUARD_PERIOD},
    {"ALLREDUCE", ROUNDEL_ALLREDUCE}, {"ALLGATHER", ROUNDEL_ALLGATHER},
    {"BROADCAST", ROUNDEL_BROADCAST}, {"ALLTOALL", ROUNDEL_ALLTOALL},
    {"REDUCESCATTER", ROUNDEL_REDUCESCATTER}, {"BARRIER", ROUNDEL_BARRIER},
    {"SEND", ROUNDEL_SEND}, {"RECV", ROUNDEL_RECV}, {"REDUCE", ROUNDEL_REDUCE},
    {"GATHER", ROUNDEL_GATHER}, {"SCATTER", ROUNDEL_SCATTER},
    {"BIT_AND", ROUNDEL_BIT_AND}, {"BIT_OR", ROUNDEL_BIT_OR}, {"BIT_XOR", ROUNDEL_BIT_XOR},
    {"Average", ROUNDEL_AVERAGE}, {"Sum", ROUNDEL_SUM}, {"Adasum", ROUNDEL_ADASUM},
    {"Min", ROUNDEL_MIN}, {"Max", ROUNDEL_MAX}, {"Product", ROUNDEL_PRODUCT},
    {"FLOAT16", ROUNDEL_FLOAT16}, {"BFLOAT16", ROUNDEL_BFLOAT16},
    {"NO_COMPRESSION", ROUNDEL_NO_COMPRESSION},
    {"UINT8", ROUNDEL_UINT8}, {"INT64", ROUNDEL_INT64}, {"VALUE_INTEGER", ROUNDEL_VALUE_INTEGER},
    {"VALUE_BYTES", ROUNDEL_VALUE_BYTES}, {"VALUE_TEXT", ROUNDEL_VALUE_TEXT},
    {"VALUE_ARRAY", ROUNDEL_VALUE_ARRAY},
});
constexpr auto kDtypes = std::to_array<Constant>({
    {"bool", ROUNDEL_BOOL}, {"int8", ROUNDEL_INT8}, {"uint8", ROUNDEL_UINT8},
    {"int16", ROUNDEL_INT16}, {"uint16", ROUNDEL_UINT16}, {"int32", ROUNDEL_INT32},
    {"uint32", ROUNDEL_UINT32}, {"int64", ROUNDEL_INT64}, {"uint64", ROUNDEL_UINT64},
    {"float16", ROUNDEL_FLOAT16}, {"bfloat16", ROUNDEL_BFLOAT16}, {"float32", ROUNDEL_FLOAT32},
    {"float64", ROUNDEL_FLOAT64}, {"complex64", ROUNDEL_COMPLEX64},
    {"complex128", ROUNDEL_COMPLEX128}, {"float8_e4m3fn", ROUNDEL_FLOAT8_E4M3FN},
    {"float8_e4m3fnuz", ROUNDEL_FLOAT8_E4M3FNUZ}, {"float8_e5m2", ROUNDEL_FLOAT8_E5M2},
    {"float8_e5m2fnuz", ROUNDEL_FLOAT8_E5M2FNUZ}, {"float8_e8m0fnu", ROUNDEL_FLOAT8_E8M0FNU},
});
// clang-format on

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
  return {name, reinterpret_cast<PyCFunction>(erased), later_abi::kFastCall, nullptr};
}

void add_constants(PyObject* module) {
  for (const auto& [name, value] : kConstants) {
    if (PyModule_AddIntConstant(module, name, value) != 0) throw PythonError();
  }
  const Ref names = own(PyTuple_New(kDtypes.size()));
  for (const auto& [name, dtype] : kDtypes) {
    PyObject* const text = own(PyUnicode_FromString(name)).release();
    if (PyTuple_SetItem(names.get(), dtype, text) != 0) throw PythonError();
  }
  if (PyObject_SetAttrString(module, "DTYPE_NAMES", names.get()) != 0) throw PythonError();
}

void add_type(PyObject* module, const Ref& type) {
  const Ref name = own(PyObject_GetAttrString(type.get(), "__name__"));
  if (PyObject_SetAttr(module, name.get(), type.get()) != 0) throw PythonError();
}

int fill_module(PyObject* module) {
  const Ref result(translated([&] {
    // Never freed, because the runtime may use the tensors in it after the interpreter exits.
    state_of(module) = new Module();
    add_constants(module);
    add_type(module, state_of(module)->gradient_type);
    add_type(module, state_of(module)->hook_state_type);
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
                            method<check_job, 0>("check_job"),
                            method<join, 2>("join"),
                            method<add_process_set, 1>("add_process_set"),
                            method<remove_process_set, 1>("remove_process_set"),
                            method<group_create, 3>("group_create"),
                            method<group_destroy, 1>("group_destroy"),
                            method<group_extend_deadline, 2>("group_extend_deadline"),
                            method<switch_timeline, 1>("switch_timeline"),
                            method<report, 0>("report"),
                            method<machine_id, 0>("machine_id"),
                            method<reserve_port, 0>("reserve_port"),
                            method<address, 1>("address"),
                            method<framework, 1>("framework"),
                            method<run, 8>("run"),
                            method<submit, 8>("submit"),
                            method<wait, 2>("wait"),
                            method<wait_on_stream, 2>("wait_on_stream"),
                            method<poll, 1>("poll"),
                            method<fast_path, 5>("fast_path"),
                            method<reducer_create, 2>("reducer_create"),
                            method<reducer_reset, 2>("reducer_reset"),
                            method<reducer_add, 5>("reducer_add"),
                            method<reducer_remove, 2>("reducer_remove"),
                            method<reducer_locate, 2>("reducer_locate"),
                            method<reducer_ready, 4>("reducer_ready"),
                            method<reducer_keep_memory, 1>("reducer_keep_memory"),
                            method<reducer_agree, 2>("reducer_agree"),
                            method<reducer_finish, 1>("reducer_finish"),
                            method<reducer_cancel, 1>("reducer_cancel"),
                            method<reducer_end_step, 3>("reducer_end_step"),
                            method<gradients_end_window, 2>("gradients_end_window"),
                            method<gradients_begin_send, 3>("gradients_begin_send"),
                            method<gradients_end_send, 1>("gradients_end_send"),
                            method<gradients_modified, 1>("gradients_modified"),
                            method<gradients_consume, 2>("gradients_consume"),
                            method<gradients_reset, 1>("gradients_reset"),
                            method<gradients_detach_hooks, 1>("gradients_detach_hooks"),
                            method<are_identical, 2>("are_identical"),
                            method<hooks_make, 2>("hooks_make"),
                            method<hooks_count_arrived, 2>("hooks_count_arrived"),
                            method<guard_create, 1>("guard_create"),
                            method<guard_steps, 1>("guard_steps"),
                            method<guard_select, 3>("guard_select"),
                            method<guard_check, 4>("guard_check"),
                            method<assign_buckets, 1>("assign_buckets"),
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

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): Python's name.
PyMODINIT_FUNC PyInit__native() {
  return roundel::python::define_module();
}
