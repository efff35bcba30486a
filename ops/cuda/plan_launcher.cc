#include "ops/cuda/plan_launcher.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ops/cuda/collectives.h"

namespace roundel::cuda {
namespace {

std::uint64_t load(std::uint64_t& word) {
  return std::atomic_ref(word).load();
}

}  // namespace

PlanLauncher::PlanLauncher(SharedCommunicator communicator, ProcessSet set, const Fabric& fabric,
                           Rank rank, const std::atomic<bool>& interrupted, Duration spin)
    : communicator_(std::move(communicator)),
      set_(std::move(set)),
      collective_(fabric, set_, {}, rank, on_wait_),
      interrupted_(interrupted),
      spin_(spin) {
  std::byte* memory = nullptr;
  check(communicator_->gpu().plugin().allocate_pinned(sizeof(DeviceLog), memory));
  log_ = std::construct_at(reinterpret_cast<DeviceLog*>(memory));
}

PlanLauncher::~PlanLauncher() {
  if (!last_eager_.done) return;
  // The staging buffer's next owner orders itself only behind the workspace's stream.
  std::ignore =
      communicator_->gpu().plugin().wait(communicator_->workspace().stream, last_eager_.done.get());
}

Event PlanLauncher::launch(PlanId plan, Work& work, Stream stream) {
  Gpu& gpu = communicator_->gpu();
  Batch batch;
  if (work.descriptor->kind == Kind::allgather) {
    for (const TensorType& type : work.descriptor->tensors)
      batch.rows.append(type.shape.front(), set_.size());
  }
  const std::array works{&work};
  const LaunchContext context{batch, works, collective_, on_wait_, interrupted_, spin_};
  const std::scoped_lock launching(launch_mutex_);
  context.throw_if_interrupted();

  // A capture can wait only for its own events, so it starts a new chain of launches.
  const std::uint64_t capture = gpu.plugin().capture_id(stream);
  if (const LastLaunch last = last_launch(capture); last.capture != capture) {
    communicator_->attach_to_graph(stream, shared_from_this());
  } else if (last.done && last.stream != stream) {
    gpu.wait_event(stream, last.done);
  }
  check(gpu.plugin().launch(LogArgs{log_, plan, /*is_start=*/true}, stream));
  NcclCollective(context, *communicator_, {stream, communicator_->workspace().staging}).run();
  check(gpu.plugin().launch(LogArgs{log_, plan, /*is_start=*/false}, stream));

  Event done = gpu.record(stream);
  const std::scoped_lock lock(mutex_);
  (capture == 0 ? last_eager_ : last_captured_) = {capture, stream, done};
  return done;
}

void PlanLauncher::make_stream_wait(Stream stream) {
  const LastLaunch last = last_launch(0);
  if (last.done && last.stream != stream) communicator_->gpu().wait_event(stream, last.done);
}

bool PlanLauncher::is_running() const {
  const std::uint64_t finished = load(log_->finished);
  return load(log_->started) != finished;
}

bool PlanLauncher::is_idle() {
  const Event done = last_launch(0).done;
  return (!done || communicator_->gpu().is_complete(done)) && !is_running();
}

void PlanLauncher::check_health() {
  if (load(log_->has_overlap) != 0) {
    throw invalid_argument("two launches of ",
                           is_group(set_.id) ? "a group" : concat("process set ", set_.public_id),
                           "'s plans ran at once. Replay a CUDA graph only after the other graphs "
                           "and launches of that set, such as on the same stream");
  }
  if (is_running()) communicator_->check_health();
}

std::optional<LaunchLog> PlanLauncher::take_log() {
  constexpr std::uint64_t kMaxEntries = DeviceLog::kEntries / 2;
  LaunchLog log{.set = set_.id, .finished = load(log_->finished)};
  log.started = load(log_->started);
  if (log.started == reported_.started && log.finished == reported_.finished) return std::nullopt;

  const std::uint64_t first = log.started - std::min(log.started - reported_.started, kMaxEntries);
  for (std::uint64_t launch = first; launch < log.started; ++launch) {
    log.entries.push_back(LogEntry{load(log_->entries.at(launch % DeviceLog::kEntries))});
  }
  // If this thread was held up, the GPU may have gone round the ring and overwritten them.
  if (load(log_->started) - first >= DeviceLog::kEntries) log.entries.clear();
  reported_ = {.started = log.started, .finished = log.finished};
  return log;
}

PlanLauncher::LastLaunch PlanLauncher::last_launch(std::uint64_t capture) {
  const std::scoped_lock lock(mutex_);
  return capture == 0 ? last_eager_ : last_captured_;
}

}  // namespace roundel::cuda
