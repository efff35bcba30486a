#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "process_sets/topology.h"
#include "runtime/profiling/events.h"

namespace roundel::profiling {

/// Adds up who has waited for whom, and where the time went. Not thread-safe.
///
/// A rank waits from its own submission until the last member's, and that member is to blame. Time
/// in which it has several operations open counts once, for the first of them to be complete.
class Report {
 public:
  explicit Report(const Topology& topology);

  void add(const Negotiated& negotiated);
  void add(const Transferred& transferred);

  /// As `roundel_report` describes it.
  [[nodiscard]] std::string json() const;
  /// The same for people.
  [[nodiscard]] std::string table() const;

 private:
  struct RankStats {
    Duration waited{};
    Clock::time_point counted_until;
    std::unordered_map<Rank, Duration> waited_for;
    /// The operations in which it came last, and for how long it kept all others waiting in them.
    std::size_t times_last = 0;
    Duration lateness{};
    Clock::time_point late_until;
    double squared_seconds = 0;

    /// The mean delay, each weighted by its length, so that being last by a hair does not dilute
    /// it.
    [[nodiscard]] double typical_seconds() const;
  };

  struct Cost {
    std::size_t calls = 0;
    std::size_t bytes = 0;
    /// Of the rank that waited longest.
    Duration waiting{};
    Duration transfer{};
  };

  Cost& cost_of(const Descriptor& operation);
  [[nodiscard]] std::vector<std::pair<std::string, Cost>> costliest(std::size_t count) const;

  const Topology& topology_;
  std::vector<RankStats> ranks_;
  std::unordered_map<std::string, Cost> costs_;
  Cost total_;
};

}  // namespace roundel::profiling
