#include "runtime/profiling/recorder.h"

#include <unistd.h>

#include <utility>

#include "base/overloaded.h"
#include "base/thread.h"

namespace roundel::profiling {
namespace {

/// If rank 0 is killed, at most this much of the timeline is lost.
constexpr Duration kDrainPeriod = std::chrono::milliseconds(100);
/// If the disk cannot keep up, further events are dropped, so that the job neither slows nor grows.
constexpr std::size_t kMaxQueued = 1'000'000;

}  // namespace

Recorder::Recorder(const Job& job)
    : is_rank_zero_(job.launch_info.rank == kCoordinatorRank),
      log_(job.settings.log, job.launch_info.rank) {
  if (!is_rank_zero_) return;
  if (job.settings.report) report_.emplace(job.topology);
  if (const std::string& path = job.settings.timeline; !path.empty()) {
    // Each later init gets a new file, so that it does not overwrite how the earlier job ended.
    timeline_.emplace(job.generation == 0 ? path : concat(path, ".", job.generation));
  }
  const std::scoped_lock lock(sink_mutex_);
  activate();
}

void Recorder::record(Event event) {
  const std::scoped_lock lock(queue_mutex_);
  if (queue_.size() < kMaxQueued) return queue_.push_back(std::move(event));
  ++dropped_;
}

void Recorder::switch_timeline(const std::optional<std::string>& path) {
  const std::scoped_lock lock(sink_mutex_);
  if (!is_rank_zero_ || finished_) return;
  drain();
  timeline_ = path ? std::optional(Timeline(*path)) : std::nullopt;
  activate();
}

std::string Recorder::report() {
  if (!is_rank_zero_) throw invalid_argument("only rank 0 has the report");
  const std::scoped_lock lock(sink_mutex_);
  drain();
  if (report_) return report_->json();
  throw invalid_argument(
      "there is no report; pass --report to roundelrun, or set ROUNDEL_REPORT=1");
}

std::string Recorder::report_table() {
  const std::scoped_lock lock(sink_mutex_);
  drain();
  return report_ ? report_->table() : "";
}

void Recorder::finish() {
  {
    const std::scoped_lock lock(sink_mutex_);
    if (std::exchange(finished_, true)) return;
    drain();
    if (report_) write_all(STDERR_FILENO, report_->table());
  }
  on_finish_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Recorder::activate() {
  active_ = timeline_ || report_;
  if (!active_ || thread_.joinable()) return;
  thread_ = start_thread("roundel-record", [this] {
    std::unique_lock lock(sink_mutex_);
    while (!on_finish_.wait_for(lock, kDrainPeriod, [this] { return finished_; })) drain();
  });
}

void Recorder::drain() {
  std::unique_lock lock(queue_mutex_);
  const std::vector<Event> events = std::exchange(queue_, {});
  const std::size_t dropped = std::exchange(dropped_, 0);
  lock.unlock();

  if (dropped != 0) log_.warning(concat("the timeline and report lack ", dropped, " events"));
  try {
    for (const Event& event : events) {
      if (report_) std::visit([&](const auto& each) { report_->add(each); }, event);
      if (timeline_)
        std::visit(
            Overloaded{[](const NotFinite&) {}, [&](const auto& each) { timeline_->add(each); }},
            event);
    }
    if (timeline_) timeline_->flush();
  } catch (const std::exception& error) {
    log_.warning(concat(error.what(), "; the timeline ends here"));
    timeline_.reset();
  }
}

TransferSpan::TransferSpan(Recorder& recorder, std::span<Work* const> works) : recorder_(recorder) {
  if (!recorder.is_active()) return;
  for (const Work* work : works) event_.operations.push_back(work->descriptor);
  event_.start = Clock::now();
}

TransferSpan::~TransferSpan() {
  if (event_.operations.empty()) return;
  event_.end = Clock::now();
  recorder_.record(std::move(event_));
}

}  // namespace roundel::profiling
