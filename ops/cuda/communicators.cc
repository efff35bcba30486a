#include "ops/cuda/communicators.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "ops/cuda/introductions.h"

namespace roundel::cuda {
namespace {

void move_handle(const SharedCommunicator& from, std::vector<ncclComm*>& to) {
  if (from && from->handle != nullptr) to.push_back(std::exchange(from->handle, nullptr));
}

}  // namespace

Communicators::Communicators(std::shared_ptr<Gpu> gpu, const Topology& topology, Duration patience,
                             Log log)
    : gpu_(std::move(gpu)), topology_(topology), patience_(patience), log_(log) {}

SharedCommunicator Communicators::find(const LaunchContext& launch_context) {
  const CollectiveContext& context = launch_context.context;
  const bool is_whole = context.absent() == 0;
  // Under the lock. It is looked up anew each time, since an abort removes it.
  const auto own = [&]() -> OfSet& {
    launch_context.throw_if_interrupted();
    return sets_[context.set().ranks];
  };
  const auto slot = is_whole ? &OfSet::whole : &OfSet::partial;
  std::unique_lock lock(mutex_);
  SharedCommunicator held = own().*slot;
  lock.unlock();
  if (held && is_whole) return held;

  // A rank that has joined misses batches, so only the ranks themselves know what they all hold.
  const bool fits = held && std::ranges::equal(held->ranks, context.ranks());
  if (introduce(launch_context, *gpu_, topology_, fits ? held->serial : 0)) return held;

  // Once the new one is made, every member has come past this line, and is through with the old.
  if (held) launch_context.await([&] { return gpu_->is_idle(); });
  auto made = std::make_shared<Communicator>(
      Communicator{.ranks = {context.ranks().begin(), context.ranks().end()},
                   .serial = launch_context.batch.number + 1});
  lock.lock();
  own().outgoing = held;
  own().*slot = made;
  lock.unlock();
  make(launch_context, made);

  std::vector<ncclComm*> old;
  lock.lock();
  move_handle(std::exchange(own().outgoing, nullptr), old);
  lock.unlock();
  // Not destroyed, since that would wait for the members that have joined.
  abort(std::move(old));
  return made;
}

void Communicators::enqueue(const LaunchContext& launch_context, const Communicator& communicator,
                            std::span<const Call> calls) {
  std::unique_lock lock(mutex_);
  launch_context.throw_if_interrupted();
  if (check(gpu_->plugin().enqueue(communicator.handle, calls.data(), calls.size()))) return;
  lock.unlock();
  await_ready(launch_context, communicator);
}

void Communicators::check_health(const Communicator& communicator) {
  const std::scoped_lock lock(mutex_);
  if (communicator.handle != nullptr) check(gpu_->plugin().query(communicator.handle));
}

void Communicators::close(std::span<const Rank> members_of_set) {
  destroy(take(members_of_set));
}

void Communicators::close_all() {
  destroy(take(std::nullopt));
}

void Communicators::abort_all() {
  abort(take(std::nullopt));
}

void Communicators::make(const LaunchContext& launch_context,
                         const SharedCommunicator& communicator) {
  const std::size_t me = launch_context.context.own_number();
  UniqueId id{};
  std::unique_lock lock(mutex_);
  launch_context.throw_if_interrupted();
  if (me == 0) check(gpu_->plugin().create(id));
  lock.unlock();
  share_from_first(launch_context, id);

  lock.lock();
  launch_context.throw_if_interrupted();
  check(gpu_->plugin().join(id, static_cast<int>(communicator->ranks.size()), static_cast<int>(me),
                            communicator->handle));
  lock.unlock();
  await_ready(launch_context, *communicator);
  log_.info(concat("made a communicator of NCCL ", version_text(gpu_->resources().nccl_version),
                   " for ", topology_.name(communicator->ranks), " on GPU ", gpu_->ordinal()));
}

void Communicators::await_ready(const LaunchContext& launch_context,
                                const Communicator& communicator) {
  launch_context.await([&] {
    // Under the lock, this shows that `abort_all` has not taken the handle.
    const std::scoped_lock lock(mutex_);
    launch_context.throw_if_interrupted();
    return check(gpu_->plugin().query(communicator.handle));
  });
}

std::vector<ncclComm*> Communicators::take(std::optional<std::span<const Rank>> members_of_set) {
  std::vector<ncclComm*> handles;
  const std::scoped_lock lock(mutex_);
  std::erase_if(sets_, [&](const auto& entry) {
    const auto& [members, set] = entry;
    if (members_of_set && !std::ranges::equal(members, *members_of_set)) return false;
    for (const SharedCommunicator& each : {set.whole, set.partial, set.outgoing}) {
      move_handle(each, handles);
    }
    return true;
  });
  return handles;
}

void Communicators::destroy(std::vector<ncclComm*> handles) {
  Plugin& plugin = gpu_->plugin();
  std::vector<ncclComm*> unfinished;
  const auto set_aside = [&](ncclComm* handle, Status status) {
    if (status.code == Status::Code::done) return false;
    unfinished.push_back(handle);
    return true;
  };
  // All are finalized before any is waited for, since ranks differ in which they have.
  std::erase_if(handles, [&](ncclComm* handle) {
    const Status status = plugin.finalize(handle);
    return status.code != Status::Code::pending && set_aside(handle, status);
  });
  Stopwatch watch;
  std::erase_if(handles, [&](ncclComm* handle) {
    Status status = plugin.query(handle);
    while (status.code == Status::Code::pending && watch.elapsed() < patience_) {
      std::this_thread::sleep_for(nap_after(watch.elapsed()));
      status = plugin.query(handle);
    }
    return set_aside(handle, status);
  });
  abort(std::move(unfinished));
  if (handles.empty()) return;
  const auto destroy_each = [gpu = gpu_, handles = std::move(handles)] {
    for (ncclComm* const handle : handles) gpu->plugin().destroy(handle);
  };
  if (!finishes_within(patience_, destroy_each)) {
    log_.info("NCCL is left to close its communicators once the other ranks close theirs");
  }
}

void Communicators::abort(std::vector<ncclComm*> handles) {
  if (handles.empty()) return;
  const auto abort_together = [gpu = gpu_, handles = std::move(handles)] {
    gpu->plugin().abort(handles.data(), handles.size());
  };
  if (!finishes_within(patience_, abort_together)) {
    log_.warning(concat("NCCL has not finished aborting after ", patience_,
                        ", so this rank goes on without it"));
  }
}

}  // namespace roundel::cuda
