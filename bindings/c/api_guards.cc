// The C functions for the guard of an optimizer's steps.

#include <mutex>
#include <string>
#include <vector>

#include "bindings/c/arguments.h"
#include "bindings/c/process.h"
#include "bindings/c/status.h"
#include "bindings/c/versioned.h"
#include "runtime/gradients/replica_check.h"
#include "runtime/gradients/warning.h"

using namespace roundel;

static_assert(ROUNDEL_GUARD_PERIOD == gradients::ReplicaCheck::kPeriod);

struct roundel_guard {  // NOLINT(readability-identifier-naming): as roundel.h names it.
  /// Recursive, since a signal handler may run in any wait.
  std::recursive_mutex mutex;
  gradients::ReplicaCheck check;
  /// Scratch space, kept to reuse its allocations.
  std::vector<std::size_t> parameter_bytes;
  gradients::Replica parameter;
  std::string warning;
};

namespace {

const gradients::Replica& read_parameter(const roundel_step& step, std::size_t index,
                                         gradients::Replica& replica) {
  const roundel_replica& given = required(
      step.parameters != nullptr ? &step.parameters[index] : step.describe(step.context, index),
      "a parameter's description");
  replica.name = to_name(given.name, "a parameter's name");
  const roundel_tensor tensor = read_versioned(given.tensor, "a tensor");
  read_type(tensor, replica.type);
  replica.view = to_view(tensor, replica.type);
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

gradients::Replicas read_replicas(const roundel_step& step, roundel_guard& scratch) {
  read_sizes(step, scratch);
  const auto parameter = [&](std::size_t index) -> const gradients::Replica& {
    return read_parameter(step, index, scratch.parameter);
  };
  return {
      .bytes = scratch.parameter_bytes,
      .parameter = parameter,
      .learning_rates = to_span(step.learning_rates, step.learning_rate_count, "learning_rates"),
      .is_before_update = step.is_before_update != 0};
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
    required(steps, "steps") = guard->check.step();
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
    guard->warning =
        gradients::warning_for(guard->check.check(*engine, agreement, read_replicas(given, *guard)),
                               engine->job().settings.replica_check);
    result = guard->warning.empty() ? nullptr : guard->warning.c_str();
  });
}
