// The part of `Engine` that creates, launches and captures plans.

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "base/limits.h"
#include "runtime/engine.h"

namespace roundel {

Plan Engine::create_plan(SharedSet set, Descriptor descriptor, int gpu, Timeout timeout) {
  check_may_wait();
  if (!can_be_plan(descriptor.kind)) throw descriptor.with_label(not_a_plan());
  Plan plan{.epoch = epoch(), .set = set};

  descriptor.is_plan = true;
  const Views no_data(descriptor.tensors.size());
  const auto creation = std::make_shared<Operation>(
      Task{std::move(set),
           {.descriptor = std::make_shared<const Descriptor>(descriptor),
            .inputs = no_data,
            .outputs = no_data,
            .gpu = {.ordinal = gpu}}});
  log_.submitted(descriptor);
  start(creation, {.will_wait = true});
  await(*creation, monitor_for(*creation, timeout));
  plan.id = static_cast<PlanId>(creation->batch);

  descriptor.is_plan = false;
  if (descriptor.device == Device::cuda) {
    plan.launcher = cuda_.find_plan_launcher(descriptor.set);
  } else {
    // On the CPU, launches are matched by this name.
    const std::string id = concat("plan ", static_cast<std::uint32_t>(plan.id));
    descriptor.name.resize(std::min(descriptor.name.size(), limits::kNameBytes - id.size() - 3));
    descriptor.name = descriptor.name.empty() ? id : concat(descriptor.name, " (", id, ")");
  }
  plan.descriptor = std::make_shared<const Descriptor>(std::move(descriptor));
  return plan;
}

void Engine::launch(const Plan& plan, Work& work, std::optional<OperationId> id) {
  work.descriptor = plan.descriptor;
  try {
    check_accepts_requests();
    if (plan.epoch != epoch()) {
      throw invalid_argument("its plan is from before an abort or a shutdown; create it again");
    }
    if (plan.descriptor->device == Device::cuda) {
      const cuda::SharedPlanLauncher launcher = plan.launcher.lock();
      if (!launcher || launcher != cuda_.find_plan_launcher(plan.set->id)) {
        throw invalid_argument("its process set was removed");
      }
      return cuda_.launch_plan(*launcher, plan.id, work, id);
    }
  } catch (const Error&) {
    // If the job has failed meanwhile, that error names the cause.
    try {
      check_accepts_requests();
      throw;
    } catch (const Error& error) {
      throw plan.descriptor->with_label(error);
    }
  }
  run({plan.set, std::move(work)}, std::nullopt);
}

Epoch Engine::epoch() {
  return {job_.generation, negotiator_.query(std::mem_fn(&ControllerClient::abort_count))};
}

void Engine::check_accepts_requests() {
  negotiator_.query(std::mem_fn(&ControllerClient::check_accepts_requests));
}

bool Engine::is_captured(const Work& work) try {
  const Descriptor& descriptor = *work.descriptor;
  return descriptor.device == Device::cuda && !descriptor.is_plan && cuda_.is_capturing(work.gpu);
} catch (const Error& error) {
  throw work.descriptor->with_label(error);
}

void Engine::capture(const std::shared_ptr<Operation>& operation) {
  Work& work = operation->work;
  const Descriptor descriptor = *work.descriptor;
  if (operation->on_done) {
    throw descriptor.with_label(
        invalid_argument("its stream is being captured, and a CUDA graph cannot call on_done"));
  }
  if (descriptor.kind == Kind::allgather && !has_equal_parts(work))
    throw descriptor.with_label(not_a_plan());
  std::unique_lock lock(capture_mutex_);
  std::erase_if(captured_plans_, [now = epoch()](const Plan& plan) { return plan.epoch != now; });
  const auto known = std::ranges::find_if(
      captured_plans_, [&](const Plan& plan) { return *plan.descriptor == descriptor; });
  std::optional<Plan> plan;
  if (known != captured_plans_.end()) plan = *known;
  lock.unlock();
  if (!plan) {
    plan = create_plan(operation->set, descriptor, work.gpu.ordinal, std::nullopt);
    lock.lock();
    captured_plans_.push_back(*plan);
    lock.unlock();
  }
  launch(*plan, work);
  handles_.open(operation);
  handles_.complete(std::array{operation.get()});
}

void Engine::verify_plans(Timeout timeout) {
  Stopwatch watch;
  for (Duration next_check = kWaitPeriod; !cuda_.are_plans_idle();) {
    const Duration waited = watch.elapsed();
    // The barrier waits for the GPU too, and reports the timeout.
    if (timeout && waited >= *timeout) break;
    if (waited >= next_check) {
      next_check = waited + kWaitPeriod;
      if (interrupted_ && interrupted_()) throw Error(ErrorCode::interrupted, "interrupted");
    }
    std::this_thread::sleep_for(cuda::poll_interval(waited));
  }
  negotiator_.report_gpu_progress();
}

}  // namespace roundel
