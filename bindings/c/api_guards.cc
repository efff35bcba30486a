// The C functions for the guard of an optimizer's steps.

#include <mutex>
#include <string>
#include <vector>

#include "bindings/c/arguments.h"
#include "bindings/c/process.h"
#include "bindings/c/status.h"
#include "bindings/c/versioned.h"
#include "runtime/gradients/guard.h"

using namespace roundel;

static_assert(ROUNDEL_GUARD_PERIOD == gradients::ReplicaCheck::kPeriod);

struct roundel_guard {  // NOLINT(readability-identifier-naming): as roundel.h names it.
  /// Recursive, since a signal handler may run in any wait.
  std::recursive_mutex mutex;
  gradients::Guard guard;
  /// Scratch space, kept to reuse its allocations.
  std::vector<gradients::Replica> parameters;
  std::vector<gradients::ReducedGradient> gradients;
  std::string warning;
};

namespace {

void read_tensor(const roundel_tensor* given, TensorType& type, TensorView& view) {
  const roundel_tensor tensor = read_versioned(given, "a tensor");
  read_type(tensor, type);
  view = to_view(tensor, type);
}

gradients::StepState read_state(const roundel_step& step, roundel_guard& scratch) {
  const auto parameters = to_span(step.parameters, step.parameter_count, "parameters");
  scratch.parameters.resize(parameters.size());
  for (auto replica = scratch.parameters.begin(); const roundel_replica& given : parameters) {
    replica->name = to_name(given.name, "a parameter's name");
    read_tensor(given.tensor, replica->type, replica->view);
    const bool is_cuda = to_device(given.device, given.device_index) == Device::cuda;
    replica->gpu = is_cuda ? std::optional(given.device_index) : std::nullopt;
    replica++->is_part = given.is_part != 0;
  }
  const auto gradients = to_span(step.gradients, step.gradient_count, "gradients");
  scratch.gradients.resize(gradients.size());
  for (auto gradient = scratch.gradients.begin(); const roundel_reduced& given : gradients) {
    read_tensor(given.own, gradient->own_type, gradient->own);
    read_tensor(given.result, gradient->result_type, gradient->result);
    gradient++->name = to_name(given.name, "a gradient's name");
  }
  const auto rates = to_span(step.learning_rates, step.learning_rate_count, "learning_rates");
  return {.replicas = {.parameters = scratch.parameters,
                       .learning_rates = rates,
                       .stream = step.stream,
                       .is_before_update = step.is_before_update != 0},
          .gradients = scratch.gradients,
          .is_loss_scaled = step.is_loss_scaled != 0};
}

}  // namespace

roundel_status roundel_guard_create(roundel_guard** guard) {
  return guarded([&] { required(guard, "guard") = new roundel_guard(); });
}

void roundel_guard_destroy(roundel_guard* guard) {
  delete guard;
}

roundel_status roundel_guard_steps(roundel_guard* guard, int64_t* steps) {
  return guarded([&] {
    const std::scoped_lock lock(required(guard, "guard").mutex);
    required(steps, "steps") = guard->guard.steps();
  });
}

roundel_status roundel_guard_check(roundel_guard* guard, const roundel_step* step, double timeout,
                                   const char** warning) {
  return guarded([&] {
    const char*& result = required(warning, "warning");
    const roundel_step given = read_versioned(step, "the step");
    const std::shared_ptr<Engine> engine = Process::instance().engine();
    const SharedSet set = engine->find_set(given.process_set);
    if (!set->contains(engine->placement().rank)) {
      throw invalid_argument("this rank is not in process set ", given.process_set);
    }
    const std::string name(to_name(given.name, "the name"));
    const gradients::Agreement agreement(*engine, set, name, to_timeout(timeout));
    const std::scoped_lock lock(required(guard, "guard").mutex);
    guard->warning = guard->guard.check(*engine, agreement, read_state(given, *guard));
    result = guard->warning.empty() ? nullptr : guard->warning.c_str();
  });
}
