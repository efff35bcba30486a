#include "ops/cuda/communicators.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "ops/cuda/handshake.h"

namespace roundel::cuda {
namespace {

bool all_end_within(Duration limit, const std::vector<std::future<void>>& ends) {
  const Clock::time_point deadline = Clock::now() + limit;
  return std::ranges::all_of(ends, [&](const std::future<void>& end) {
    return end.wait_until(deadline) == std::future_status::ready;
  });
}

}  // namespace

Communicators::Communicators(std::shared_ptr<Gpu> gpu, const Topology& topology,
                             Duration cleanup_timeout, Log log)
    : gpu_(std::move(gpu)), topology_(topology), cleanup_timeout_(cleanup_timeout), log_(log) {}

template <typename Access>
auto Communicators::with_entry(const LaunchContext& launch, Access access) {
  const std::scoped_lock lock(mutex_);
  launch.throw_if_interrupted();
  return access(sets_[launch.collective.set().ranks]);
}

SharedCommunicator Communicators::get_or_create(const LaunchContext& launch) {
  const CollectiveContext& collective = launch.collective;
  const bool is_full = collective.joined_count() == 0;
  const auto slot = is_full ? &SetEntry::full : &SetEntry::partial;
  SharedCommunicator cached = with_entry(launch, [&](SetEntry& entry) { return entry.*slot; });
  if (cached && is_full) return cached;

  // A rank that has joined misses batches, so the ranks must compare their cached communicators.
  const bool same_ranks = cached && std::ranges::equal(cached->ranks(), collective.ranks());
  if (handshake(launch, *gpu_, topology_, same_ranks ? cached->serial() : 0)) return cached;

  // Drain first. Creating the new communicator then proves that all are done with the old one.
  if (cached) launch.await([&] { return gpu_->is_idle(cached->workspace().stream); });
  auto workspace = with_entry(launch, [](SetEntry& entry) { return entry.workspace; });
  if (!workspace) {
    // Sends get no workspace of their own, because a rank may have thousands of peers.
    const bool is_separate = gpu_->orders_communicators() && !has_all_ranks(collective.set().id) &&
                             launch.works.front()->descriptor->kind != Kind::send_recv;
    workspace = is_separate ? gpu_->take_workspace() : gpu_->main_workspace();
  }
  SharedCommunicator created = make(launch, workspace);
  with_entry(launch, [&](SetEntry& entry) {
    entry.workspace = workspace;
    entry.previous = std::exchange(entry.*slot, created);
  });
  connect(launch, *created);
  with_entry(launch, [](SetEntry& entry) { entry.previous = nullptr; });
  // Abort the old communicator, because closing it would wait for the members that have joined.
  if (cached) abort({cached});
  return created;
}

SharedPlanLauncher Communicators::get_or_create_plan_launcher(const LaunchContext& launch) {
  const CollectiveContext& collective = launch.collective;
  const SetId set = collective.set().id;
  const auto find = [=](SetEntry& entry) {
    return entry.plans.contains(set) ? entry.plans.at(set) : nullptr;
  };
  if (auto cached = with_entry(launch, find)) return cached;
  handshake(launch, *gpu_, topology_, /*serial=*/0);
  auto created = std::make_shared<PlanLauncher>(
      make(launch, gpu_->take_workspace()), collective.set(), collective.fabric(),
      collective.own_rank(), launch.interrupted, launch.spin);
  with_entry(launch, [&](SetEntry& entry) { entry.plans[set] = created; });
  connect(launch, *created->communicator());
  return created;
}

std::vector<SharedPlanLauncher> Communicators::plan_launchers() {
  std::vector<SharedPlanLauncher> launchers;
  const std::scoped_lock lock(mutex_);
  for (const auto& [members, entry] : sets_) {
    for (const auto& [set, launcher] : entry.plans) launchers.push_back(launcher);
  }
  return launchers;
}

SharedCommunicator Communicators::make(const LaunchContext& launch,
                                       std::shared_ptr<const Workspace> workspace) const {
  const std::span ranks = launch.collective.ranks();
  return std::make_shared<Communicator>(
      gpu_, std::move(workspace), std::vector(ranks.begin(), ranks.end()), launch.batch.number + 1);
}

void Communicators::connect(const LaunchContext& launch, Communicator& communicator) const {
  communicator.connect(launch);
  log_.info(concat("made a ", gpu_->needs_blocking_calls() ? "blocking " : "",
                   "communicator of NCCL ", version_text(gpu_->properties().nccl_version), " for ",
                   topology_.name(communicator.ranks()), " on GPU ", gpu_->ordinal()));
}

std::vector<SharedCommunicator> Communicators::take(const ProcessSet* set) {
  std::vector<SharedCommunicator> taken;
  const std::scoped_lock lock(mutex_);
  for (auto& [members, entry] : sets_) {
    if (set != nullptr && members != set->ranks) continue;
    taken.insert(taken.end(), {entry.full, entry.partial, entry.previous});
    entry = {.plans = std::move(entry.plans)};
    std::erase_if(entry.plans, [&](const auto& keyed) {
      if (set != nullptr && keyed.first != set->id) return false;
      taken.push_back(keyed.second->communicator());
      return true;
    });
  }
  std::erase_if(sets_, [](const auto& keyed) {
    return !keyed.second.workspace && keyed.second.plans.empty();
  });
  std::erase(taken, nullptr);
  return taken;
}

// Each communicator ends on its own thread, because one may wait for another: for its kernels here,
// or for a rank that ends them in another order.

void Communicators::close(const std::vector<SharedCommunicator>& communicators) const {
  std::vector<std::future<void>> ends;
  for (const SharedCommunicator& each : communicators) {
    auto end =
        run_detached("roundel-close", [each, timeout = cleanup_timeout_] { each->close(timeout); });
    if (!each->has_graphs()) ends.push_back(std::move(end));
  }
  if (!all_end_within(2 * cleanup_timeout_, ends)) {
    log_.info("NCCL is left to close its communicators once the other ranks close theirs");
  }
}

void Communicators::abort(const std::vector<SharedCommunicator>& communicators) const {
  std::vector<std::future<void>> ends;
  for (const SharedCommunicator& each : communicators) {
    auto end =
        run_detached("roundel-close", [each, grace = cleanup_timeout_ / 5] { each->abort(grace); });
    // NCCL stops its kernels at once, but then waits for the graphs to be destroyed.
    if (!each->has_graphs()) ends.push_back(std::move(end));
  }
  if (!all_end_within(cleanup_timeout_, ends)) {
    log_.warning(concat("NCCL has not finished aborting after ", cleanup_timeout_,
                        ", so this rank goes on without it"));
  }
}

}  // namespace roundel::cuda
