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
  /// Each breaks a rule of controller/vote_terms.h.
  bool votes_while_busy = false;
  bool hides_exits = false;
  bool takes_ballot_back = false;
  bool digest_lacks_dtype = false;
  /// A barrier does not report the launch log first.
  bool skips_launch_report = false;
  /// A launch log leaves out what it has not finished.
  bool hides_unfinished_launches = false;
};

struct Result {
  /// Empty unless a rule was broken.
  std::string violation;
  Rank ranks = 0;
  /// How many votes agreed on something.
  int voted = 0;
  /// How many of those votes were on bursts of several operations.
  int voted_bursts = 0;
  /// How many messages went from a relay to its group.
  int relayed = 0;
  /// How many errors named a rank whose launches differed.
  int deviants_named = 0;
  /// Every outcome that an operation had. An empty value stands for success.
  std::set<std::optional<ErrorCode>> outcomes;
};

/// Runs the real clients, coordinator, relays and codec through one random job. The
/// steps of all programs, links and executors are interleaved at random. It checks that:
///
/// 1. every rank runs its batches in the job-wide order, and members agree on each batch's
///    contents;
/// 2. each operation completes exactly once, with an outcome that the schedule allows;
/// 3. every rank that is alive reaches the end of its program and shuts down;
/// 4. a rank whose launches of plans differ is named before any barrier succeeds.
Result simulate(std::uint64_t seed, const Bug& bug = {});

}  // namespace roundel::simulation
