#pragma once

#include <optional>
#include <span>

#include "base/batch.h"
#include "base/log.h"
#include "ops/work.h"
#include "runtime/init/job.h"

namespace roundel::profiling {

/// Logs each step of an operation's way at the debug and trace levels. At other levels, a call
/// costs one comparison. Thread-safe.
class OperationLog {
 public:
  explicit OperationLog(const Job& job) : job_(job), log_(job.settings.log, job.launch_info.rank) {}

  void submitted(const Descriptor& operation) const {
    if (log_.shows(LogLevel::debug)) write_submitted(operation);
  }
  /// On rank 0: the coordinator has received a rank's request.
  void requested(const Descriptor& operation, Rank from) const {
    if (log_.shows(LogLevel::trace)) write_requested(operation, from);
  }
  /// This rank is about to run a batch.
  void agreed(const Batch& batch, std::span<Work* const> works, const ProcessSet& set) const {
    if (log_.shows(LogLevel::debug)) write_agreed(batch, works, set);
  }
  /// The operation has been agreed by a vote that also carried its data.
  void agreed_with_data(const Descriptor& operation) const {
    if (log_.shows(LogLevel::debug)) write_agreed_with_data(operation);
  }
  void finished(const Descriptor& operation, const std::optional<Error>& failure) const {
    if (log_.shows(LogLevel::debug)) write_finished(operation, failure);
  }

 private:
  void write_submitted(const Descriptor& operation) const;
  void write_requested(const Descriptor& operation, Rank from) const;
  void write_agreed(const Batch& batch, std::span<Work* const> works, const ProcessSet& set) const;
  void write_agreed_with_data(const Descriptor& operation) const;
  void write_finished(const Descriptor& operation, const std::optional<Error>& failure) const;

  const Job& job_;
  Log log_;
};

}  // namespace roundel::profiling
