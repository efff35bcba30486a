#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/ids.h"
#include "base/time.h"

// The messages between an elastic worker and the launcher. They are JSON, because the worker's side
// is in Python: roundel/_membership.py.
namespace roundel::launcher {

/// From a worker to the launcher.
struct Report {
  enum class Kind : std::uint8_t {
    /// The worker is in no epoch, and wants a rank in the next one.
    waiting,
    /// The worker holds the state and is training.
    running,
    /// The worker is about to leave its epoch, and will then wait.
    leaving,
    /// An exception has ended the worker's training function.
    raised,
    /// The training function has returned, and the worker waits for `done` or `again`.
    finished,
  };

  Kind kind{};
  /// The error that makes the worker leave, if any, and the ranks that the error names.
  std::string error;
  std::vector<Rank> suspects;
  /// How many commits the worker has completed in this epoch.
  std::int64_t commits = 0;
  /// Whether the exception shows that the ranks' programs disagree, which no restart can fix.
  bool is_bug = false;
  /// With `running`, from rank 0: what going back to the commit has cost.
  std::optional<std::int64_t> steps_redone;
  std::optional<Duration> time_lost;

  /// Returns nothing if the text is not a valid report.
  static std::optional<Report> parse(std::string_view text);
};

/// From the launcher to a worker.
struct Notice {
  enum class Kind : std::uint8_t {
    /// Assigns a rank in a new epoch, as the variables that `init` reads.
    place,
    /// Cancels the rendezvous, because the epoch has lost a worker.
    recall,
    /// The worker must leave the epoch at its next commit.
    change,
    /// The answers to `finished`: return the result, or run the training function again.
    done,
    again,
    /// The worker is not needed and must exit.
    leave,
    /// The job has failed.
    end,
  };

  Kind kind{};
  Environment::Values variables;
  bool has_arrivals = false;
  std::string reason;

  [[nodiscard]] std::string encode() const;
};

}  // namespace roundel::launcher
