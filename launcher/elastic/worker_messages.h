#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/ids.h"

// What a worker and the launcher of an elastic job tell each other. It is JSON, since the worker's
// end is in Python: roundel/_membership.py.
namespace roundel::launcher {

/// From a worker.
struct Report {
  enum class Kind : std::uint8_t {
    /// It is in no epoch, and wants a place in the next.
    waiting,
    /// It holds the state, and trains.
    running,
    /// It is about to leave its epoch, and will then wait.
    leaving,
    /// An exception has ended its training.
    raised,
    /// Its training has returned, and it waits for `done` or `again`.
    finished,
  };

  Kind kind{};
  /// Why it is leaving, unless that was planned, and the ranks that it blames.
  std::string error;
  std::vector<Rank> suspects;
  /// How many commits it has seen through in this epoch.
  std::int64_t commits = 0;
  /// Whether what it has raised shows that the ranks' programs differ.
  bool is_bug = false;

  /// Nothing if the text is no report.
  static std::optional<Report> parse(std::string_view text);
};

/// To a worker.
struct Notice {
  enum class Kind : std::uint8_t {
    /// Its place in a new epoch, as the variables that `init` reads.
    place,
    /// The epoch has lost a worker, so there is no use in waiting for the other ranks to meet.
    recall,
    /// At its next commit it is to leave the epoch.
    change,
    /// The answers to `finished`.
    done,
    again,
    /// It is no longer needed, and is to exit.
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
