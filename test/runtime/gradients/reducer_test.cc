// The gradient reducer, on the CPU and on CUDA alike.

#include <gmock/gmock.h>

#include <random>

#include "test/support/plans.h"

namespace roundel {
namespace {

using testing::Each;
using testing::HasSubstr;
using Indices = std::vector<std::size_t>;

class Gradients : public JobTest {
 protected:
  /// Runs enough equal steps for buckets, and on CUDA for plans, to be in use.
  void run_steady_steps(TestReducer& reducer, const Indices& all) const {
    for (int step = 0; step < 5; ++step) {
      reducer.fill(all, rank + step);
      ASSERT_OK(reducer.round(all));
      ASSERT_THAT(reducer.results(), Each(rank_sum() + size * step));
    }
  }
};

TEST_F(Gradients, AreSummedWhicheverRanksHaveThemInWhateverOrder) {
  constexpr std::size_t kParameters = 6;
  for (const bool share_buckets : {false, true}) {
    TestReducer reducer(kParameters, share_buckets);
    std::mt19937 random(1);  // The same on all ranks.
    for (int trial = 0; trial < 4; ++trial) {
      run_steady_steps(reducer, {5, 4, 3, 2, 1, 0});
      Indices own;
      std::vector<int> expected(kParameters);
      for (int each = 0; each < size; ++each) {
        Indices theirs{5, 4, 3, 2, 1, 0};
        if (random() % 2 == 0) std::ranges::shuffle(theirs, random);
        if (random() % 2 == 0) theirs.resize(random() % kParameters);
        for (const std::size_t index : theirs) expected[index] += each + 1;
        if (each == rank) own = theirs;
      }
      reducer.fill(own, rank + 1);
      ASSERT_OK(reducer.round(own));
      EXPECT_EQ(reducer.results(), expected);
      EXPECT_EQ(std::ssize(own) + std::ssize(reducer.wanted),
                std::ranges::count_if(expected, [](int sum) { return sum != 0; }));
    }
  }
}

TEST_F(Gradients, GoOnWithoutARankThatHasJoined) {
  const Indices all{2, 1, 0};
  TestReducer reducer(all.size(), /*share_buckets=*/true);
  run_steady_steps(reducer, all);
  // The second step would split the bucket if all ranks were there.
  for (const Indices& own : rank == 0 ? std::vector<Indices>() : std::vector{all, {2}, all}) {
    reducer.fill(own, 1);
    ASSERT_OK(reducer.round(own));
    EXPECT_EQ(reducer.results().back(), size - 1);
  }
  ASSERT_OK(roundel_join(ROUNDEL_GLOBAL_PROCESS_SET, ROUNDEL_NO_TIMEOUT, nullptr));
  run_steady_steps(reducer, all);
}

TEST_F(Gradients, SurviveAnAbortInARoundAndAShutdown) {
  const Indices all{1, 0};
  TestReducer reducer(all.size(), /*share_buckets=*/false);
  run_steady_steps(reducer, all);
  ASSERT_OK(reducer.ready(1));
  abort_on_all();
  EXPECT_EQ(reducer.round({0}), ROUNDEL_ABORTED);
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  run_steady_steps(reducer, all);

  ASSERT_OK(barrier());
  ASSERT_OK(roundel_shutdown());
  ASSERT_OK(roundel_init(nullptr));
  run_steady_steps(reducer, all);
}

TEST_F(Gradients, CompareFlagsAndAgreeOnSparseOnes) {
  TestReducer reducer(1, /*share_buckets=*/true);
  roundel_reducer* const handle = reducer.reducer.get();
  const roundel_gradient sparse{.index = 0, .sparse_dimensions = 1 + rank, .is_increment = 1};
  ASSERT_OK(roundel_reducer_ready(handle, sparse, nullptr, ROUNDEL_CPU, 0, nullptr));
  const std::array<std::int64_t, 2> flags{rank, INT64_MIN};
  roundel_agreement agreed = ROUNDEL_AGREEMENT_INIT;
  ASSERT_OK(roundel_reducer_agree(handle, flags.data(), flags.size(), ROUNDEL_NO_TIMEOUT, &agreed));
  EXPECT_THAT(std::vector(agreed.lowest, agreed.lowest + 2), testing::ElementsAre(0, INT64_MIN));
  EXPECT_THAT(std::vector(agreed.highest, agreed.highest + 2),
              testing::ElementsAre(size - 1, INT64_MIN));
  ASSERT_EQ(agreed.wanted_count, 1U);
  EXPECT_EQ(agreed.wanted->sparse_dimensions, 1);
  EXPECT_EQ(agreed.wanted->is_increment, 1);
  ASSERT_OK(roundel_reducer_finish(handle, nullptr, ROUNDEL_NO_TIMEOUT));

  EXPECT_EQ(roundel_reducer_finish(handle, nullptr, ROUNDEL_NO_TIMEOUT), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_EQ(roundel_reducer_remove(handle, 1), ROUNDEL_INVALID_ARGUMENT);
}

TEST_F(Gradients, NameTheRankThatLacksAParameterOrHasAnotherShape) {
  if (size == 1) GTEST_SKIP() << "it needs a peer";
  TestReducer reducer(2, /*share_buckets=*/true);
  for (int step = 0; step < 2; ++step) ASSERT_OK(reducer.round({1, 0}));
  synchronize();

  if (rank == 1) reducer.gradients[0].shape = {10, 10};
  EXPECT_EQ(reducer.round({1, 0}), ROUNDEL_MISMATCH);
  EXPECT_THAT(last_message(), HasSubstr("\"p1 and 1 more\": tensor 2 of 2: shapes differ"));

  if (rank == 1) {
    ASSERT_OK(roundel_reducer_remove(reducer.reducer.get(), 0));
  }
  EXPECT_EQ(reducer.round(rank == 1 ? Indices() : Indices{0}), ROUNDEL_MISMATCH);
  EXPECT_THAT(last_message(), HasSubstr("gradient \"p0\": the parameters differ: rank 1"));
  synchronize();
}

TEST_F(Gradients, GoOnAfterARoundThatAllHaveCancelled) {
  TestReducer reducer(2, /*share_buckets=*/false);
  roundel_reducer* const handle = reducer.reducer.get();
  ASSERT_OK(reducer.ready(rank == 0 ? 0 : 1));
  roundel_agreement agreed = ROUNDEL_AGREEMENT_INIT;
  ASSERT_OK(roundel_reducer_agree(handle, nullptr, 0, ROUNDEL_NO_TIMEOUT, &agreed));
  ASSERT_OK(roundel_reducer_cancel(handle, ROUNDEL_NO_TIMEOUT));
  run_steady_steps(reducer, {1, 0});
}

TEST(Buckets, CloseOnceTheyAreLargeEnough) {
  const std::array<std::size_t, 6> bytes{1, 3 << 20, 1 << 20, 1, 30 << 20, 0};
  std::array<std::size_t, 6> buckets{};
  ASSERT_OK(roundel_assign_buckets(bytes.size(), bytes.data(), ROUNDEL_CPU, buckets.data()));
  EXPECT_THAT(buckets, testing::ElementsAre(0, 0, 0, 1, 1, 2));
  ASSERT_OK(roundel_assign_buckets(bytes.size(), bytes.data(), ROUNDEL_CUDA, buckets.data()));
  EXPECT_THAT(buckets, testing::ElementsAre(0, 0, 0, 0, 1, 2));
}

}  // namespace
}  // namespace roundel
