#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/time.h"
#include "process_sets/rank_state.h"

namespace roundel {

/// The coordinator's recent knowledge of what late ranks are doing. It asks shortly before a
/// deadline, so that an error can show their stacks without waiting for them. Not thread-safe.
class StateCache {
 public:
  /// How long before a deadline to ask.
  static constexpr Duration kLeadTime = std::chrono::seconds(1);
  /// Returns when to ask, if the deadline is at `limit`.
  static Duration time_to_ask(Duration limit) { return std::max(limit / 2, limit - kLeadTime); }

  /// `ask` requests a rank's state, which is then passed to `record`. If it is empty, no rank is
  /// asked, and every rank counts as idle.
  StateCache(Topology topology, std::function<void(Rank)> ask)
      : topology_(std::move(topology)), ask_(std::move(ask)) {}

  // In these, a state counts only if it is recent, and was asked for at `since` or later.

  /// Asks those ranks whose state does not count, or soon will not.
  void refresh(std::span<const Rank> ranks, Duration since, Duration now);
  /// Whether the rank is known to have no active thread.
  [[nodiscard]] bool is_idle(Rank rank, Duration since, Duration now) const;
  /// Returns lines to append to a message.
  [[nodiscard]] std::string describe(std::span<const Rank> ranks, Duration since,
                                     Duration now) const;
  /// Returns the error with the states of its ranks appended.
  [[nodiscard]] Error explain(const Error& error, Duration since, Duration now) const;

  /// Throws if the rank was not asked.
  void record(Rank rank, RankState state, Duration now);

 private:
  struct Answer {
    RankState state;
    Duration asked_at{};
    Duration received_at{};
  };

  [[nodiscard]] const RankState* find(Rank rank, Duration since, Duration oldest) const;

  Topology topology_;
  std::function<void(Rank)> ask_;
  /// When each rank was asked that has yet to answer.
  std::map<Rank, Duration> asked_at_;
  std::map<Rank, Answer> answers_;
};

}  // namespace roundel
