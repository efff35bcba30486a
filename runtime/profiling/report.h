#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "process_sets/topology.h"
#include "runtime/profiling/events.h"

namespace roundel::profiling {

/// Adds up which ranks waited for which, and the time spent on each tensor. Not thread-safe.
///
/// A rank waits from its own submission until the last member's, and the wait is charged to that
/// member. When a rank waits for several operations at once, the time counts only for the first to
/// complete.
class Report {
 public:
  explicit Report(const Topology& topology);

  void add(const Negotiated& negotiated);
  void add(const Transferred& transferred);
  void add(const NotFinite& not_finite);

  /// Returns what `roundel_report` describes.
  [[nodiscard]] std::string json() const;
  /// Returns a summary for people to read.
  [[nodiscard]] std::string table() const;

 private:
  struct RankStats {
    Duration waited{};
    Clock::time_point counted_until;
    std::unordered_map<Rank, Duration> waited_for;
    /// How often this rank submitted last, and for how long in total it was the only one missing.
    std::size_t times_last = 0;
    Duration lateness{};
    Clock::time_point late_until;
    double squared_seconds = 0;
    /// How often only this rank had gradients that were not finite.
    std::size_t times_not_finite = 0;

    /// The mean delay, weighted by length so that many tiny delays do not hide a few long ones.
    [[nodiscard]] double typical_seconds() const;
  };

  struct Cost {
    std::size_t calls = 0;
    std::size_t bytes = 0;
    /// Summed over the calls, each time for the rank that waited longest.
    Duration waiting{};
    Duration transfer{};
  };

  /// Returns a line if one rank has caused nearly all the gradients that were not finite.
  [[nodiscard]] std::string describe_not_finite() const;
  Cost& cost_of(const Descriptor& operation);
  [[nodiscard]] std::vector<std::pair<std::string, Cost>> costliest(std::size_t count) const;

  const Topology& topology_;
  std::vector<RankStats> ranks_;
  std::unordered_map<std::string, Cost> costs_;
  Cost total_;
  std::size_t times_not_finite_ = 0;
};

}  // namespace roundel::profiling
