#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "launcher/elastic/worker_messages.h"
#include "launcher/job/job_files.h"

namespace roundel::launcher {

/// Collects an elastic job's failures for its summary.
class FailureLog {
 public:
  void add(Failure failure) { entries_.push_back(std::move(failure)); }

  /// Gives the cost that a worker reports to the failures since the previous recovery.
  void record_recovery(Report report) {
    if (!report.time_lost) return;
    for (; recovered_ < entries_.size(); ++recovered_) {
      Failure& failure = entries_[recovered_];
      failure.time_lost = std::exchange(report.time_lost, Duration());
      if (report.steps_redone) failure.steps_redone = std::exchange(report.steps_redone, 0);
    }
  }

  [[nodiscard]] const std::vector<Failure>& entries() const { return entries_; }

 private:
  std::vector<Failure> entries_;
  std::size_t recovered_ = 0;
};

}  // namespace roundel::launcher
