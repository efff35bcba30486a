#include <utility>

#include "bindings/common/interrupt.h"
#include "bindings/python/native/functions.h"

namespace roundel::python {
namespace {

/// The runtime's `interrupted` callback. A signal handler's exception stays set for `check` to
/// find.
int run_signal_handlers(void* context) {
  const auto& module = *static_cast<const Module*>(context);
  if (PyThread_get_thread_ident() != module.main_thread || Py_IsInitialized() == 0) return 0;
  const GilLock gil;
  return PyErr_CheckSignals() != 0 ? 1 : 0;
}

std::vector<std::int32_t> to_ranks(PyObject* tuple) {
  std::vector<std::int32_t> ranks;
  for (Py_ssize_t i = 0; i < length(tuple); ++i)
    ranks.push_back(to_int32(item(tuple, i), "a rank"));
  return ranks;
}

}  // namespace

Ref version(Module& /*module*/, Arguments /*arguments*/) {
  return own(PyUnicode_FromString(roundel_version()));
}

Ref mpi_built(Module& /*module*/, Arguments /*arguments*/) {
  return own(PyBool_FromLong(roundel_mpi_built()));
}

Ref nccl_built(Module& /*module*/, Arguments /*arguments*/) {
  return own(PyLong_FromLong(roundel_nccl_built()));
}

Ref init(Module& module, Arguments arguments) {
  std::vector<std::vector<std::int32_t>> ranks;
  std::vector<roundel_ranks> sets;
  for (Py_ssize_t i = 0; i < length(arguments[0]); ++i) {
    ranks.push_back(to_ranks(item(arguments[0], i)));
    sets.push_back({ranks.back().data(), ranks.back().size()});
  }
  const std::vector<std::int32_t> members = to_ranks(arguments[1]);
  module.main_thread = PyLong_AsUnsignedLongMask(arguments[2]);
  roundel_options options = ROUNDEL_OPTIONS_INIT;
  options.members = {members.data(), members.size()};
  options.process_sets = sets.data();
  options.process_set_count = sets.size();
  options.interrupted = &run_signal_handlers;
  module.threads.prepare();
  options.describe_threads = [](void* context, roundel_threads* threads) {
    *threads = static_cast<Module*>(context)->threads.describe();
  };
  options.context = &module;
  check(without_gil([&] { return roundel_init(&options); }));
  return share(Py_None);
}

Ref shutdown(Module& module, Arguments arguments) {
  const bool retires = arguments[0] == Py_True;
  const roundel_status status =
      without_gil([=] { return retires ? roundel_retire() : roundel_shutdown(); });
  if (status == ROUNDEL_OK) {
    module.last_stale = module.last_submitted;
    // Releasing a tensor may run Python code that uses the table, so empty the table first.
    const auto ended = std::exchange(module.pending_ops, {});
  }
  check(status);
  return share(Py_None);
}

Ref is_initialized(Module& /*module*/, Arguments /*arguments*/) {
  return own(PyBool_FromLong(roundel_is_initialized()));
}

Ref info(Module& /*module*/, Arguments /*arguments*/) {
  roundel_info info = ROUNDEL_INFO_INIT;
  check(roundel_get_info(&info));
  return own(Py_BuildValue("iiiiiiNNN", info.rank, info.size, info.local_rank, info.local_size,
                           info.cross_rank, info.cross_size, PyBool_FromLong(info.homogeneous),
                           PyBool_FromLong(info.mpi_enabled),
                           PyBool_FromLong(info.mpi_multithreaded)));
}

Ref abort(Module& /*module*/, Arguments arguments) {
  check(roundel_abort(to_text(arguments[0], "reason")));
  return share(Py_None);
}

Ref reset(Module& /*module*/, Arguments arguments) {
  const double timeout = to_timeout(arguments[0]);
  int undid_abort = 0;
  check(without_gil([&] { return roundel_reset(timeout, &undid_abort); }));
  return own(PyBool_FromLong(undid_abort));
}

Ref check_job(Module& /*module*/, Arguments /*arguments*/) {
  check(roundel_check());
  return share(Py_None);
}

Ref join(Module& /*module*/, Arguments arguments) {
  const std::int32_t id = to_int32(arguments[0], "a process set's id");
  const double timeout = to_timeout(arguments[1]);
  std::int32_t last = 0;
  check(without_gil([&] { return roundel_join(id, timeout, &last); }));
  return own(PyLong_FromLong(last));
}

Ref add_process_set(Module& /*module*/, Arguments arguments) {
  const std::vector<std::int32_t> ranks = to_ranks(arguments[0]);
  std::int32_t id = 0;
  check(without_gil([&] { return roundel_add_process_set({ranks.data(), ranks.size()}, &id); }));
  return own(PyLong_FromLong(id));
}

Ref remove_process_set(Module& /*module*/, Arguments arguments) {
  const std::int32_t id = to_int32(arguments[0], "a process set's id");
  check(without_gil([=] { return roundel_remove_process_set(id); }));
  return share(Py_None);
}

Ref group_create(Module& /*module*/, Arguments arguments) {
  const std::vector<std::int32_t> ranks = to_ranks(arguments[0]);
  const char* const name = to_text(arguments[1], "a group's name");
  const double timeout = to_timeout(arguments[2]);
  std::int32_t id = 0;
  check(without_gil(
      [&] { return roundel_group_create({ranks.data(), ranks.size()}, name, timeout, &id); }));
  return own(PyLong_FromLong(id));
}

Ref group_destroy(Module& /*module*/, Arguments arguments) {
  check(roundel_group_destroy(to_int32(arguments[0], "a group's id")));
  return share(Py_None);
}

Ref group_extend_deadline(Module& /*module*/, Arguments arguments) {
  check(roundel_group_extend_deadline(to_int32(arguments[0], "a group's id"),
                                      to_timeout(arguments[1])));
  return share(Py_None);
}

Ref switch_timeline(Module& /*module*/, Arguments arguments) {
  const char* const path = to_text(arguments[0], "file_path");
  check(without_gil([=] { return roundel_switch_timeline(path); }));
  return share(Py_None);
}

Ref machine_id(Module& /*module*/, Arguments /*arguments*/) {
  const char* id = nullptr;
  check(roundel_machine_id(&id));
  return own(PyUnicode_FromString(id));
}

Ref reserve_port(Module& /*module*/, Arguments /*arguments*/) {
  std::uint16_t port = 0;
  check(roundel_reserve_port(&port));
  return own(PyLong_FromLong(port));
}

Ref report(Module& /*module*/, Arguments /*arguments*/) {
  const char* json = nullptr;
  check(without_gil([&] { return roundel_report(&json); }));
  return own(PyUnicode_FromString(json));
}

}  // namespace roundel::python
