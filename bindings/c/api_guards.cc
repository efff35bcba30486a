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
  std::vector<std::size_t> parameter_bytes;
  gradients::Replica parameter;
  std::vector<gradients::ReducedGradient> gradients;
  std::string warning;
};

namespace {

void read_tensor(const roundel_tensor* given, TensorType& type, TensorView& view) {
  const roundel_tensor tensor = read_versioned(given, "a tensor");
  read_type(tensor, type);
  view = to_view(tensor, type);
}

const gradients::Replica& read_parameter(const roundel_step& step, std::size_t index,
                                         gradients::Replica& replica) {
  const roundel_replica& given = required(
      step.parameters != nullptr ? &step.parameters[index] : step.describe(step.context, index),
      "a parameter's description");
  replica.name = to_name(given.name, "a parameter's name");
  read_tensor(given.tensor, replica.type, replica.view);
  const bool is_cuda = to_device(given.device, given.device_index) == Device::cuda;
  replica.gpu = is_cuda ? std::optional(given.device_index) : std::nullopt;
  replica.stream = given.stream;
  replica.is_part = given.is_part != 0;
  return replica;
}

void read_sizes(const roundel_step& step, roundel_guard& scratch) {
  if (step.parameters == nullptr && step.describe != nullptr) {
    const auto bytes = to_span(step.parameter_bytes, step.parameter_count, "parameter_bytes");
    return scratch.parameter_bytes.assign(bytes.begin(), bytes.end());
  }
  scratch.parameter_bytes.resize(
      to_span(step.parameters, step.parameter_count, "parameters").size());
  for (std::size_t index = 0; std::size_t& bytes : scratch.parameter_bytes) {
    const gradients::Replica& replica = read_parameter(step, index++, scratch.parameter);
    bytes = replica.is_part ? 0 : replica.type.bytes();
  }
}

gradients::StepState read_state(const roundel_step& step, roundel_guard& scratch) {
  read_sizes(step, scratch);
  const auto parameter = [&](std::size_t index) -> const gradients::Replica& {
    return read_parameter(step, index, scratch.parameter);
  };
  const auto gradients = to_span(step.gradients, step.gradient_count, "gradients");
  scratch.gradients.resize(gradients.size());
  for (auto gradient = scratch.gradients.begin(); const roundel_reduced& given : gradients) {
    read_tensor(given.own, gradient->own_type, gradient->own);
    read_tensor(given.result, gradient->result_type, gradient->result);
    gradient++->name = to_name(given.name, "a gradient's name");
  }
  const auto rates = to_span(step.learning_rates, step.learning_rate_count, "learning_rates");
  return {.replicas = {.bytes = scratch.parameter_bytes,
                       .parameter = parameter,
                       .learning_rates = rates,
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
