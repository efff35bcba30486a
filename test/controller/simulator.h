#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "controller/messages.h"

namespace roundel::simulation {

/// Changes what the coordinator is about to send, to plant a bug.
using Tamper = std::function<void(std::vector<Envelope>&)>;

struct Bug {
  Tamper tamper;
  /// Each breaks a rule of `VoteState`.
  bool votes_while_busy = false;
  bool never_disables = false;
};

struct Result {
  /// Empty unless a rule was broken.
  std::string violation;
  Rank ranks = 0;
  /// The operations that the vote lane has agreed on.
  int voted = 0;
  /// And its bursts of several.
  int voted_bursts = 0;
  /// The messages that have gone from a relay to its party.
  int relayed = 0;
  /// All that became of operations; nothing stands for success.
  std::set<std::optional<ErrorCode>> outcomes;
};

/// Runs the real members, coordinator, ballot, routes and codec through one random job, with every
/// step of every program, link and executor in a random order. The rules are:
///
///  - each rank runs its batches in the one order, and members agree on what is in each;
///  - each operation completes exactly once, in a way that its circumstances allow;
///  - every rank that is alive reaches the end of its program and shuts down.
Result simulate(std::uint64_t seed, const Bug& bug = {});

}  // namespace roundel::simulation
