#include "test/controller/simulator.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "base/environment.h"
#include "test/controller/steady_job.h"

namespace roundel::simulation {
namespace {

TEST(Simulator, FindsNoViolationInRandomSchedules) {
  const auto variable = Environment::current().find("SIMULATED_SCHEDULES");
  const std::int64_t schedules = variable ? variable->integer(1, 1'000'000'000) : 300;
  std::set<std::optional<ErrorCode>> outcomes;
  Rank max_ranks = 0;
  int voted = 0;
  int voted_bursts = 0;
  int relayed = 0;
  int deviants_named = 0;
  for (std::int64_t seed = 0; seed < schedules; ++seed) {
    Result result = simulate(static_cast<std::uint64_t>(seed));
    ASSERT_EQ(result.violation, "") << "seed " << seed << ", " << result.ranks << " ranks";
    voted += result.voted;
    voted_bursts += result.voted_bursts;
    relayed += result.relayed;
    deviants_named += result.deviants_named;
    outcomes.merge(result.outcomes);
    max_ranks = std::max(max_ranks, result.ranks);
  }
  EXPECT_GE(max_ranks, schedules >= 10'000 ? 64 : 32);
  EXPECT_GT(voted, schedules / 10);
  EXPECT_GT(voted_bursts, schedules / 100);
  EXPECT_GT(relayed, schedules);
  EXPECT_GT(deviants_named, schedules / 10);
  using enum ErrorCode;
  EXPECT_THAT(outcomes,
              testing::UnorderedElementsAre(std::nullopt, invalid_argument, not_initialized,
                                            mismatch, deadlock, timeout, aborted, peer));
}

/// The violations that a planted bug causes in a few schedules.
std::vector<std::string> violations(const Bug& bug, std::uint64_t seeds = 200) {
  std::vector<std::string> found;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) found.push_back(simulate(seed, bug).violation);
  return found;
}

TEST(Simulator, CatchesARankThatGetsTwoBatchesInTheWrongOrder) {
  const Tamper swap_batches = [](std::vector<Envelope>& envelopes) {
    const auto is_batch_for_one = [](const Envelope& envelope) {
      return envelope.to == 1 && std::holds_alternative<Batch>(envelope.message);
    };
    const auto first = std::ranges::find_if(envelopes, is_batch_for_one);
    if (first == envelopes.end()) return;
    const auto second = std::find_if(first + 1, envelopes.end(), is_batch_for_one);
    if (second != envelopes.end()) std::iter_swap(first, second);
  };
  const auto found = violations({swap_batches});
  EXPECT_THAT(found, testing::Contains("the job is stuck"));
  EXPECT_THAT(found, testing::Contains(testing::HasSubstr("out of order")));
}

TEST(Simulator, CatchesARankThatFusesInAnotherOrder) {
  const Tamper reverse_ids = [](std::vector<Envelope>& envelopes) {
    for (auto& [to, message] : envelopes) {
      auto* const batch = std::get_if<Batch>(&message);
      if (batch != nullptr && to == 1) std::ranges::reverse(batch->ids);
    }
  };
  EXPECT_THAT(violations({reverse_ids}), testing::Contains(testing::HasSubstr("different")));
}

TEST(Simulator, CatchesARankThatVotesWhileItHasWorkQueued) {
  EXPECT_THAT(violations({.votes_while_busy = true}, 1000),
              testing::Contains("a rank votes ahead of a queued batch"));
}

TEST(Simulator, CatchesARankThatLeavesOthersWaitingInAVote) {
  EXPECT_THAT(violations({.hides_exits = true}, 20), testing::Contains("the job is stuck"));
}

TEST(Simulator, CatchesARankThatTakesItsBallotBack) {
  EXPECT_THAT(violations({.takes_ballot_back = true}),
              testing::Contains("ranks ended a vote differently"));
}

TEST(Simulator, CatchesATermThatLetsALateRankSkipItsError) {
  const Tamper begin_term_after_error = [](std::vector<Envelope>& envelopes) {
    const auto is_error = [](const Envelope& envelope) {
      return std::holds_alternative<Rejection>(envelope.message);
    };
    if (std::ranges::none_of(envelopes, is_error)) return;
    for (const Rank rank : {0, 1}) envelopes.push_back({rank, TermBegin{1000}});
  };
  EXPECT_THAT(violations({begin_term_after_error}, 1000),
              testing::Contains(testing::HasSubstr("unexpected success")));
}

TEST(Simulator, CatchesADigestThatHidesAMismatch) {
  EXPECT_THAT(violations({.digest_lacks_dtype = true}),
              testing::Contains(testing::HasSubstr("unexpected success")));
}

TEST(Simulator, CatchesABarrierThatPassesAfterDifferentPlans) {
  EXPECT_THAT(violations({.skips_launch_report = true}),
              testing::Contains(testing::ContainsRegex("barrier .* unexpected success")));
}

TEST(Simulator, CatchesALogThatHidesALaunchThatWaitsForever) {
  EXPECT_THAT(violations({.hides_unfinished_launches = true}),
              testing::Contains("the job is stuck"));
}

TEST(Simulator, FindsThatAVotedStepCostsTheCoordinatorNoMessage) {
  const std::vector<std::int64_t> counts(40, 1000);
  const Cluster cluster{.hosts = 4, .ranks_per_host = 24, .has_relays = true, .has_votes = true};
  EXPECT_EQ(measure_steady_step(cluster, counts).messages, 0U);
}

TEST(Simulator, FindsThatACoordinatedStepsTrafficDependsOnHostsAndNotOnRanks) {
  const std::vector<std::int64_t> counts(40, 1000);
  const Load few =
      measure_steady_step({.hosts = 4, .ranks_per_host = 3, .has_relays = true}, counts);
  const Load many =
      measure_steady_step({.hosts = 4, .ranks_per_host = 24, .has_relays = true}, counts);
  const Load direct = measure_steady_step({.hosts = 4, .ranks_per_host = 24}, counts);
  // Five bursts, each asked for and committed once on each host.
  EXPECT_EQ(many.messages, 4U * 5 * 2);
  EXPECT_EQ(many.messages, few.messages);
  EXPECT_EQ(many.bytes, few.bytes);
  EXPECT_EQ(direct.messages, 95U * 5 * 2);
}

}  // namespace
}  // namespace roundel::simulation
