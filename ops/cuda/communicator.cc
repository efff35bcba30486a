#include "ops/cuda/communicator.h"

#include <utility>

#include "base/thread.h"
#include "ops/cuda/handshake.h"

namespace roundel::cuda {

using namespace std::chrono_literals;

Communicator::Communicator(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Workspace> workspace,
                           std::vector<Rank> ranks, std::uint64_t serial)
    : gpu_(std::move(gpu)),
      workspace_(std::move(workspace)),
      ranks_(std::move(ranks)),
      serial_(serial) {}

void Communicator::connect(const LaunchContext& launch) {
  const std::size_t me = launch.collective.own_member();
  UniqueId id{};
  if (me == 0) check(gpu_->plugin().get_unique_id(id));
  broadcast_unique_id(launch, id);

  if (gpu_->needs_blocking_calls()) {
    // There is no handle to abort until the call returns, so an abort leaves this thread behind.
    std::future<void> init = run_detached("roundel-nccl", [self = shared_from_this(), id, me] {
      const Status status = self->initialize(id, me);
      if (self->is_closed_) return self->abort(Duration());
      check(status);
    });
    launch.await([&] { return init.wait_for(0s) == std::future_status::ready; });
    init.get();
  } else {
    const auto lock = lock_if_open();
    check(initialize(id, me));
  }
  await_ready(launch);
}

void Communicator::enqueue(const LaunchContext& launch, Stream stream,
                           std::span<const Call> calls) {
  auto lock = lock_if_open();
  launch.throw_if_interrupted();
  if (check(gpu_->plugin().enqueue(handle_, stream, calls.data(), calls.size()))) return;
  lock.unlock();
  await_ready(launch);
}

bool Communicator::check_health() {
  const std::unique_lock lock(mutex_, 1ms);
  if (ncclComm* const handle = lock ? handle_.load() : nullptr) check(gpu_->plugin().query(handle));
  return lock.owns_lock();
}

void Communicator::attach_to_graph(Stream stream, std::shared_ptr<void> owner) {
  using Reference = std::pair<SharedCommunicator, std::shared_ptr<void>>;
  const auto release = [](void* object) {
    auto* const reference = static_cast<Reference*>(object);
    --reference->first->graphs_;
    // The last reference frees the GPU's resources, and CUDA forbids that on this thread.
    run_detached("roundel-close", [reference] { delete reference; });
  };
  auto reference = std::make_unique<Reference>(shared_from_this(), std::move(owner));
  check(gpu_->plugin().attach_to_graph(stream, release, reference.get()));
  std::ignore = reference.release();
  ++graphs_;
}

void Communicator::close(Duration timeout) {
  ncclComm* const handle = take_handle(timeout);
  if (handle == nullptr) return;
  Plugin& plugin = gpu_->plugin();
  Status status = plugin.finalize(handle);
  if (status.code == Status::Code::done) status = plugin.query(handle);
  for (Stopwatch watch; status.code == Status::Code::pending && watch.elapsed() < timeout;) {
    std::this_thread::sleep_for(poll_interval(watch.elapsed()));
    status = plugin.query(handle);
  }
  status.code == Status::Code::done ? plugin.destroy(handle) : plugin.abort(handle);
}

void Communicator::abort(Duration grace) {
  if (ncclComm* const handle = take_handle(grace)) gpu_->plugin().abort(handle);
}

std::unique_lock<std::timed_mutex> Communicator::lock_if_open() {
  std::unique_lock lock(mutex_);
  if (is_closed_) throw Error(ErrorCode::aborted, "the transfer was interrupted");
  return lock;
}

Status Communicator::initialize(const UniqueId& id, std::size_t member) {
  ncclComm* handle = nullptr;
  const Status status =
      gpu_->plugin().init_comm(id, static_cast<int>(ranks_.size()), static_cast<int>(member),
                               gpu_->needs_blocking_calls(), handle);
  handle_ = handle;
  return status;
}

void Communicator::await_ready(const LaunchContext& launch) {
  launch.await([&] {
    const auto lock = lock_if_open();
    return check(gpu_->plugin().query(handle_));
  });
}

ncclComm* Communicator::take_handle(Duration grace) {
  is_closed_ = true;
  const std::unique_lock lock(mutex_, grace);
  return handle_.exchange(nullptr);
}

}  // namespace roundel::cuda
