#include "ops/cuda/communicators.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "ops/cuda/handshake.h"

namespace roundel::cuda {
namespace {

void move_handle(const SharedCommunicator& from, std::vector<ncclComm*>& to) {
  if (from && from->handle != nullptr) to.push_back(std::exchange(from->handle, nullptr));
}

}  // namespace

Communicators::Communicators(std::shared_ptr<Gpu> gpu, const Topology& topology,
                             Duration cleanup_timeout, Log log)
    : gpu_(std::move(gpu)), topology_(topology), cleanup_timeout_(cleanup_timeout), log_(log) {}

SharedCommunicator Communicators::get_or_create(const LaunchContext& launch) {
  const CollectiveContext& collective = launch.collective;
  const bool is_full = collective.joined_count() == 0;
  // Needs the lock. The entry is looked up at each use, because an abort erases it.
  const auto entry = [&]() -> SetEntry& {
    launch.throw_if_interrupted();
    return sets_[collective.set().ranks];
  };
  const auto slot = is_full ? &SetEntry::full : &SetEntry::partial;
  std::unique_lock lock(mutex_);
  SharedCommunicator cached = entry().*slot;
  lock.unlock();
  if (cached && is_full) return cached;

  // A rank that has joined misses batches, so the ranks must compare their cached communicators.
  const bool same_ranks = cached && std::ranges::equal(cached->ranks, collective.ranks());
  if (handshake(launch, *gpu_, topology_, same_ranks ? cached->serial : 0)) return cached;

  // Drain first. Creating the new communicator then proves that all are done with the old one.
  if (cached) launch.await([&] { return gpu_->is_idle(); });
  auto created = std::make_shared<Communicator>(
      Communicator{.ranks = {collective.ranks().begin(), collective.ranks().end()},
                   .serial = launch.batch.number + 1});
  lock.lock();
  entry().previous = cached;
  entry().*slot = created;
  lock.unlock();
  create(launch, created);

  std::vector<ncclComm*> old;
  lock.lock();
  move_handle(std::exchange(entry().previous, nullptr), old);
  lock.unlock();
  // Abort the old communicator, because destroying it would wait for the members that have joined.
  abort(std::move(old));
  return created;
}

void Communicators::enqueue(const LaunchContext& launch, const Communicator& communicator,
                            std::span<const Call> calls) {
  std::unique_lock lock(mutex_);
  launch.throw_if_interrupted();
  if (check(gpu_->plugin().enqueue(communicator.handle, calls.data(), calls.size()))) return;
  lock.unlock();
  await_ready(launch, communicator);
}

void Communicators::check_health(const Communicator& communicator) {
  const std::scoped_lock lock(mutex_);
  if (communicator.handle != nullptr) check(gpu_->plugin().query(communicator.handle));
}

void Communicators::create(const LaunchContext& launch, const SharedCommunicator& communicator) {
  const std::size_t me = launch.collective.own_member();
  UniqueId id{};
  std::unique_lock lock(mutex_);
  launch.throw_if_interrupted();
  if (me == 0) check(gpu_->plugin().get_unique_id(id));
  lock.unlock();
  broadcast_unique_id(launch, id);

  lock.lock();
  launch.throw_if_interrupted();
  check(gpu_->plugin().init_comm(id, static_cast<int>(communicator->ranks.size()),
                                 static_cast<int>(me), communicator->handle));
  lock.unlock();
  await_ready(launch, *communicator);
  log_.info(concat("made a communicator of NCCL ", version_text(gpu_->resources().nccl_version),
                   " for ", topology_.name(communicator->ranks), " on GPU ", gpu_->ordinal()));
}

void Communicators::await_ready(const LaunchContext& launch, const Communicator& communicator) {
  launch.await([&] {
    // Checking for an interruption under the lock proves that `abort_all` has not taken the handle.
    const std::scoped_lock lock(mutex_);
    launch.throw_if_interrupted();
    return check(gpu_->plugin().query(communicator.handle));
  });
}

std::vector<ncclComm*> Communicators::take(std::optional<std::span<const Rank>> members_of_set) {
  std::vector<ncclComm*> handles;
  const std::scoped_lock lock(mutex_);
  std::erase_if(sets_, [&](const auto& entry) {
    const auto& [members, set] = entry;
    if (members_of_set && !std::ranges::equal(members, *members_of_set)) return false;
    for (const SharedCommunicator& each : {set.full, set.partial, set.previous}) {
      move_handle(each, handles);
    }
    return true;
  });
  return handles;
}

void Communicators::destroy(std::vector<ncclComm*> handles) {
  Plugin& plugin = gpu_->plugin();
  std::vector<ncclComm*> unfinished;
  const auto mark_unfinished = [&](ncclComm* handle, Status status) {
    if (status.code == Status::Code::done) return false;
    unfinished.push_back(handle);
    return true;
  };
  // Finalize all before waiting for any, because ranks hold different sets of communicators.
  std::erase_if(handles, [&](ncclComm* handle) {
    const Status status = plugin.finalize(handle);
    return status.code != Status::Code::pending && mark_unfinished(handle, status);
  });
  Stopwatch watch;
  std::erase_if(handles, [&](ncclComm* handle) {
    Status status = plugin.query(handle);
    while (status.code == Status::Code::pending && watch.elapsed() < cleanup_timeout_) {
      std::this_thread::sleep_for(poll_interval(watch.elapsed()));
      status = plugin.query(handle);
    }
    return mark_unfinished(handle, status);
  });
  abort(std::move(unfinished));
  if (handles.empty()) return;
  const auto destroy_each = [gpu = gpu_, handles = std::move(handles)] {
    for (ncclComm* const handle : handles) gpu->plugin().destroy(handle);
  };
  if (!finishes_within(cleanup_timeout_, destroy_each)) {
    log_.info("NCCL is left to close its communicators once the other ranks close theirs");
  }
}

void Communicators::abort(std::vector<ncclComm*> handles) {
  if (handles.empty()) return;
  const auto abort_together = [gpu = gpu_, handles = std::move(handles)] {
    gpu->plugin().abort(handles.data(), handles.size());
  };
  if (!finishes_within(cleanup_timeout_, abort_together)) {
    log_.warning(concat("NCCL has not finished aborting after ", cleanup_timeout_,
                        ", so this rank goes on without it"));
  }
}

}  // namespace roundel::cuda
