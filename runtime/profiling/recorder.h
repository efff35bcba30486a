#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "ops/work.h"
#include "runtime/init/job.h"
#include "runtime/profiling/report.h"
#include "runtime/profiling/timeline.h"

namespace roundel::profiling {

/// Takes rank 0's events at the cost of a lock, and has a thread of its own write them to the
/// timeline and add them to the tally. On other ranks it does nothing. Thread-safe.
class Recorder : NonMovable {
 public:
  explicit Recorder(const Job& job);
  ~Recorder() { finish(); }

  /// Whether it is worth making an event.
  [[nodiscard]] bool is_active() const { return active_.load(std::memory_order_relaxed); }
  void record(Event event);

  /// Completes the present timeline, if any, and begins one at `path`, if any.
  void switch_timeline(const std::optional<std::string>& path);
  /// As JSON. Throws unless it is kept here.
  std::string report();
  /// Completes the timeline, and prints the report if it was asked for.
  void finish();

 private:
  // These need `sink_mutex_`.
  void activate();
  void drain();

  bool is_rank_zero_;
  Log log_;
  std::atomic<bool> active_ = false;

  std::mutex queue_mutex_;
  std::vector<Event> queue_;
  std::size_t dropped_ = 0;

  std::mutex sink_mutex_;
  std::condition_variable on_finish_;
  std::optional<Timeline> timeline_;
  std::optional<Report> report_;
  bool finished_ = false;
  std::thread thread_;
};

/// Records the time for which it exists as the transfer of these operations.
class TransferSpan : NonMovable {
 public:
  TransferSpan(Recorder& recorder, std::span<Work* const> works);
  ~TransferSpan();

 private:
  Recorder& recorder_;
  Transferred event_;
};

}  // namespace roundel::profiling
