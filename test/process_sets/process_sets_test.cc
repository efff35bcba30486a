#include "process_sets/registry.h"
#include "process_sets/topology.h"
#include "test/support/errors.h"

namespace roundel {
namespace {

using testing::ElementsAre;

TEST(SetRegistry, ReusesPublicIdsButNotInternalIds) {
  SetRegistry sets(4);
  const SharedSet first = sets.add({2, 0});
  EXPECT_THAT(first->ranks, ElementsAre(0, 2));
  EXPECT_EQ(sets.add({1})->public_id, 2);
  sets.remove({0, 2});
  EXPECT_EQ(sets.find(first->id), nullptr);

  const SharedSet again = sets.add({0, 2});
  EXPECT_EQ(again->public_id, first->public_id);
  EXPECT_NE(again->id, first->id);
}

TEST(SetRegistry, RejectsInvalidAndDuplicateSets) {
  SetRegistry sets(3);
  EXPECT_THAT([&] { sets.add({}); }, fails_with("at least one rank"));
  EXPECT_THAT([&] { sets.add({0, 3}); }, fails_with("has rank 3, but the job's ranks are 0 to 2"));
  EXPECT_THAT([&] { sets.add({-1}); }, fails_with("has rank -1"));
  EXPECT_THAT([&] { sets.add({1, 1}); }, fails_with("has rank 1 twice"));
  EXPECT_THAT([&] { sets.add({2, 1, 0}); }, fails_with("already process set 0"));
  EXPECT_THAT([&] { sets.remove({0, 1, 2}); }, fails_with("cannot be removed"));
  EXPECT_THAT([&] { return sets.at(1); }, fails_with("no process set has id 1"));
  EXPECT_THAT([&] { sets.add_group(SetId::world, {1}); }, fails_with("the id of a process set"));
}

TEST(Topology, PlacesRanksOnUnevenHosts) {
  const Topology topology({"a", "a", "b", "c", "c", "c"});
  EXPECT_EQ(topology.place(2), (Placement{2, 6, 0, 1, 1, 3, false}));
  EXPECT_EQ(topology.place(4), (Placement{4, 6, 1, 3, 1, 2, false}));
  EXPECT_TRUE(Topology({"a", "b", "a", "b"}).place(3).homogeneous);
}

/// It would take hours if each placement needed a pass over the ranks.
TEST(Topology, PlacesEveryRankOfAHugeJob) {
  constexpr Rank kHosts = 25'000;
  std::vector<std::string> hosts;
  for (const Rank rank : ranks_below(8 * kHosts)) hosts.push_back(to_text(rank % kHosts));
  const Topology topology(std::move(hosts));
  for (const Rank rank : ranks_below(8 * kHosts)) {
    ASSERT_EQ(topology.place(rank),
              (Placement{rank, 8 * kHosts, rank / kHosts, 8, rank % kHosts, kHosts, true}));
  }
}

TEST(Topology, BlamesTheMinorityOrEveryoneInATie) {
  const Topology topology({"a", "a", "a", "b", "b"});
  const std::vector<std::string> values{"x", "x", "y", "x", "x"};
  const auto mismatch = topology.describe_mismatch(std::vector{0, 1, 2, 3, 4}, values);
  EXPECT_EQ(mismatch.description, "ranks 0-1, 3-4 gave x, rank 2 (a) gave y");
  EXPECT_THAT(mismatch.ranks, ElementsAre(2));
  EXPECT_THAT(topology.describe_mismatch(std::vector{1, 4}, std::span(values).subspan(1, 2)).ranks,
              ElementsAre(1, 4));
}

}  // namespace
}  // namespace roundel
