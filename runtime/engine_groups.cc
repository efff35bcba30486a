// The part of `Engine` that creates groups, and keeps their calls in order.

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/engine.h"

namespace roundel {
namespace {

/// Whether a CUDA call may become a plan. It must be the same on all members.
bool may_repeat(const Work& work) {
  const Descriptor& call = *work.descriptor;
  return can_be_plan(call.kind) && !CudaBackend::needs_host(call) &&
         (call.kind != Kind::allgather || has_equal_parts(work));
}

}  // namespace

std::int32_t Engine::add_group(std::vector<Rank> ranks, std::string_view name, Timeout timeout) {
  Descriptor descriptor{.kind = Kind::add_group,
                        .name = std::string(name),
                        .members = job_.sets.normalize(std::move(ranks))};
  const SharedSet members = subset_of(*find_set(0), descriptor.members);
  if (!members->contains(placement_.rank)) {
    throw descriptor.with_label(invalid_argument(
        "rank ", placement_.rank, " is not one of its ranks, ", bracketed(members->ranks)));
  }
  return run_control_operation(std::move(descriptor), members, timeout);
}

void Engine::remove_group(std::int32_t public_id) {
  const SetId group = find_group(public_id);
  negotiator_.update([=](ControllerClient& client) {
    if (client.sets().find(group)) client.exit_group(group);
  });
  groups_.remove(group);
}

void Engine::extend_deadline(std::int32_t public_id, Timeout deadline) {
  constexpr std::int64_t kForever = std::numeric_limits<std::uint32_t>::max();
  const std::int64_t seconds =
      deadline ? std::min(std::chrono::ceil<std::chrono::seconds>(*deadline).count(), kForever)
               : kForever;
  const GroupDeadline message{find_group(public_id), static_cast<std::uint32_t>(seconds)};
  negotiator_.update([=](ControllerClient& client) { client.extend_deadline(message); });
}

SetId Engine::find_group(std::int32_t public_id) {
  const SetId id = find_set(public_id)->id;
  if (!is_group(id)) throw invalid_argument("process set ", public_id, " is not a group");
  return id;
}

bool Engine::start_in_group(const std::shared_ptr<Operation>& operation) {
  Work& work = operation->work;
  const bool is_cuda_collective =
      work.descriptor->device == Device::cuda && is_collective(work.descriptor->kind);
  const std::optional<Plan> plan = is_cuda_collective ? find_plan_for(operation) : std::nullopt;

  const auto [starts_batch, to_finish] = groups_.track(operation);
  for (const std::shared_ptr<Operation>& earlier : to_finish)
    await_earlier(*earlier, earlier->done);
  if (!plan) {
    if (starts_batch) {
      Descriptor unfused = *work.descriptor;
      unfused.starts_batch = true;
      work.descriptor = std::make_shared<const Descriptor>(std::move(unfused));
    }
    return false;
  }

  // NCCL can deadlock unless all ranks launch its communicators in one order: that of the calls.
  for (const std::shared_ptr<Operation>& earlier : groups_.take_negotiated())
    await_earlier(*earlier, earlier->launched);
  handles_.open(operation);
  try {
    launch(*plan, work, operation->id);
  } catch (...) {
    handles_.discard(*operation);
    throw;
  }
  operation->launched = true;
  return true;
}

std::optional<Plan> Engine::find_plan_for(const std::shared_ptr<Operation>& operation) {
  const Work& work = operation->work;
  if (job_.settings.cache_capacity == 0 || !may_repeat(work)) return std::nullopt;
  auto [plan, previous] = groups_.find_repeat(work.descriptor, epoch());
  if (plan || !previous) return plan;
  await_earlier(*previous, previous->launched);
  if (previous->done && previous->work.failure) return std::nullopt;
  plan = create_plan(operation->set, *work.descriptor, work.gpu.ordinal, std::nullopt);
  groups_.set_repeat(work.descriptor, {.plan = plan});
  return plan;
}

void Engine::note_negotiated(const std::shared_ptr<Operation>& operation,
                             const SharedDescriptor& call) {
  if (call->device != Device::cuda || !is_collective(call->kind)) return;
  groups_.add_negotiated(operation);
  if (may_repeat(operation->work)) groups_.set_repeat(call, {.previous = operation});
}

void Engine::await_earlier(Operation& operation, const std::atomic<bool>& goal) {
  if (goal) return;
  check_may_wait();
  WaitMonitor monitor = monitor_for(operation, std::nullopt);
  work_until(goal, operation.id, monitor);
  if (const auto error = monitor.overriding_error(/*has_failed=*/false)) throw Error(*error);
}

}  // namespace roundel
