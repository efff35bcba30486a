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

/// Queues rank 0's events, and writes them to the timeline and the report on its own thread. On
/// other ranks it does nothing. Thread-safe.
class Recorder : NonMovable {
 public:
  explicit Recorder(const Job& job);
  ~Recorder() { finish(); }

  /// Whether anything consumes events.
  [[nodiscard]] bool is_active() const { return active_.load(std::memory_order_relaxed); }
  void record(Event event);

  /// Closes the current timeline, if any, and starts a new one if `path` is given.
  void switch_timeline(const std::optional<std::string>& path);
  /// Returns the report as JSON. Throws unless this is rank 0 and the report is turned on.
  std::string report();
  /// Returns the report as a table, or nothing if there is no report.
  std::string report_table();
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

/// Records its own lifetime as the transfer time of these operations.
class TransferSpan : NonMovable {
 public:
  TransferSpan(Recorder& recorder, std::span<Work* const> works);
  ~TransferSpan();

 private:
  Recorder& recorder_;
  Transferred event_;
};

}  // namespace roundel::profiling
