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

  void submitted(const Descriptor& operation) const;
  /// On rank 0: the coordinator has received a rank's request.
  void requested(const Descriptor& operation, Rank from) const;
  /// This rank is about to run a batch.
  void agreed(const Batch& batch, std::span<Work* const> works, const ProcessSet& set) const;
  /// The operation has been agreed by a vote that also carried its data.
  void agreed_with_data(const Descriptor& operation) const;
  void finished(const Descriptor& operation, const std::optional<Error>& failure) const;

 private:
  const Job& job_;
  Log log_;
};

}  // namespace roundel::profiling
