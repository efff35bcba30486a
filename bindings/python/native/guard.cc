// The guard of an optimizer's steps. Python holds it in a capsule.

#include <optional>
#include <vector>

#include "bindings/python/native/functions.h"

namespace roundel::python {
namespace {

constexpr const char* kGuardCapsule = "roundel.guard";

roundel_guard* to_guard(PyObject* capsule) {
  void* const guard = PyCapsule_GetPointer(capsule, kGuardCapsule);
  if (guard == nullptr) throw PythonError();
  return static_cast<roundel_guard*>(guard);
}

}  // namespace

Ref guard_create(Module& /*module*/, Arguments /*arguments*/) {
  roundel_guard* guard = nullptr;
  check(roundel_guard_create(&guard));
  return own(PyCapsule_New(guard, kGuardCapsule,
                           [](PyObject* capsule) { roundel_guard_destroy(to_guard(capsule)); }));
}

Ref guard_steps(Module& /*module*/, Arguments arguments) {
  roundel_guard* const guard = to_guard(arguments[0]);
  std::int64_t steps = 0;
  check(without_gil([&] { return roundel_guard_steps(guard, &steps); }));
  return own(PyLong_FromLongLong(steps));
}

Ref guard_check(Module& /*module*/, Arguments arguments) {
  enum : std::uint8_t { kGuard, kFramework, kProcessSet, kNames, kParameters, kRates, kIsBefore };
  const Framework& framework = Framework::from_python(arguments[kFramework]);
  roundel_step step = ROUNDEL_STEP_INIT;
  step.name = "replica check";
  step.is_before_update = arguments[kIsBefore] == Py_True ? 1 : 0;
  step.process_set = to_int32(arguments[kProcessSet], "a process set's id");

  std::vector<Tensors> described(static_cast<std::size_t>(length(arguments[kParameters])));
  std::vector<roundel_replica> parameters;
  parameters.reserve(described.size());
  std::optional<std::int32_t> gpu;
  for (Py_ssize_t i = 0; Tensors & each : described) {
    framework.describe(item(arguments[kParameters], i), /*to_be_overwritten=*/false, each);
    if (each.gpu()) gpu = each.gpu();
    parameters.push_back({.name = to_text(item(arguments[kNames], i++), "a parameter's name"),
                          .tensor = each.finish().data(),
                          .device = each.gpu() ? ROUNDEL_CUDA : ROUNDEL_CPU,
                          .device_index = each.gpu().value_or(0)});
  }
  step.parameters = parameters.data();
  step.parameter_count = parameters.size();
  if (gpu) step.stream = framework.current_stream(*gpu).handle;

  std::vector<double> rates;
  for (Py_ssize_t i = 0; i < length(arguments[kRates]); ++i) {
    rates.push_back(to_double(item(arguments[kRates], i), "a learning rate"));
  }
  step.learning_rates = rates.data();
  step.learning_rate_count = rates.size();

  roundel_guard* const guard = to_guard(arguments[kGuard]);
  const char* warning = nullptr;
  check(
      without_gil([&] { return roundel_guard_check(guard, &step, ROUNDEL_NO_TIMEOUT, &warning); }));
  return own(Py_BuildValue("z", warning));
}

}  // namespace roundel::python
