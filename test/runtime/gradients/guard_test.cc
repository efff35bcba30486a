// The checks for drifting replicas and for the source of a NaN, on the CPU and on CUDA alike.

#include <gmock/gmock.h>

#include <bit>
#include <limits>
#include <memory>

#include "test/support/plans.h"

namespace roundel {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Warnings = std::vector<std::string>;

/// A GPU's results are compared up to this many steps late, since the tests wait for it at each.
constexpr int kLag = 3;

class Guards : public JobTest {
 protected:
  void SetUp() override {
    JobTest::SetUp();
    if (size == 1) GTEST_SKIP() << "it needs a peer";
    roundel_guard* made = nullptr;
    ASSERT_OK(roundel_guard_create(&made));
    guard.reset(made);
  }

  Warnings check_replicas(int steps) {
    const std::array views{first.view(), second.view()};
    const roundel_request where = request_for(ROUNDEL_ALLREDUCE, views[0]);
    std::array<roundel_replica, 2> replicas{
        {{"first", views.data(), where.device, where.device_index, 0, where.stream},
         {"second", &views[1], where.device, where.device_index, 0, where.stream}}};
    roundel_step step = ROUNDEL_STEP_INIT;
    step.name = "guard";
    if (stated_bytes.empty()) {
      step.parameters = replicas.data();
    } else {
      step.parameter_bytes = stated_bytes.data();
      step.context = &replicas;
      step.describe = [](void* context, std::size_t index) -> const roundel_replica* {
        return &static_cast<decltype(replicas)*>(context)->at(index);
      };
    }
    step.parameter_count = replicas.size();
    step.learning_rates = &rate;
    step.learning_rate_count = 1;
    Warnings warnings;
    for (int done = 0; done < steps; ++done) {
      const char* warning = nullptr;
      EXPECT_EQ(roundel_guard_check(guard.get(), &step, ROUNDEL_NO_TIMEOUT, &warning), ROUNDEL_OK);
      if (warning != nullptr) warnings.emplace_back(warning);
      synchronize();
    }
    return warnings;
  }

  /// In step 3, this rank's gradient "p1" has `value` in its last element.
  static Warnings reduce_with(float value, bool is_loss_scaled = false) {
    const std::vector<std::size_t> all{2, 1, 0};
    TestReducer reducer(all.size(), /*share_buckets=*/true);
    Warnings warnings;
    for (int step = 1; step <= 3 + kLag; ++step) {
      reducer.fill(all, 1);
      if (step == 3) reducer.gradients[1].values.back() = value;
      EXPECT_EQ(reducer.round(all), ROUNDEL_OK);
      const char* warning = nullptr;
      const int is_scaled = is_loss_scaled && step == 3 ? 1 : 0;
      EXPECT_EQ(roundel_reducer_end_step(reducer.reducer.get(), step, is_scaled, &warning),
                ROUNDEL_OK);
      if (warning != nullptr) warnings.emplace_back(warning);
      synchronize();
    }
    return warnings;
  }

  std::unique_ptr<roundel_guard, decltype(&roundel_guard_destroy)> guard{nullptr,
                                                                         &roundel_guard_destroy};
  Tensor<float> first = Tensor<float>::of({3}, [](int i) { return i; });
  Tensor<float> second = Tensor<float>::of({50, 101}, [](int i) { return i; });
  double rate = 0.5;
  /// If not empty, the guard gets these sizes, and asks for the parameters that it needs.
  std::vector<std::size_t> stated_bytes;
};

TEST_F(Guards, NameOneFlippedBitWithinAPeriod) {
  EXPECT_THAT(check_replicas(2), IsEmpty());
  // The part with this element has just had its turn.
  float& value = second.values[160];
  if (rank == 1) value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) ^ 1U);
  EXPECT_THAT(
      check_replicas(ROUNDEL_GUARD_PERIOD + 2 * kLag),
      ElementsAre(AllOf(HasSubstr("replicas of \"second\" differ"), HasSubstr("rank 1 ("))));
}

TEST_F(Guards, CoverParametersWhoseStatedSizesAreOutdated) {
  stated_bytes = {1000, 101};
  EXPECT_THAT(check_replicas(2), IsEmpty());
  if (rank == 1) second.values.back() = 0;
  EXPECT_THAT(check_replicas(ROUNDEL_GUARD_PERIOD + 2 * kLag),
              ElementsAre(HasSubstr("replicas of \"second\" differ")));
}

TEST_F(Guards, WarnAgainOnlyAfterTheReplicasHaveBeenEqual) {
  for (int time = 0; time < 2; ++time) {
    rate = rank;
    EXPECT_THAT(check_replicas(2 * kLag), testing::SizeIs(1));
    rate = 1;
    EXPECT_THAT(check_replicas(time == 0 ? 100 : 0), IsEmpty());
  }
}

TEST_F(Guards, NameALearningRateThatDiffers) {
  EXPECT_THAT(check_replicas(2), IsEmpty());
  if (rank == 1) rate = 0.25;
  EXPECT_THAT(check_replicas(2 * kLag),
              ElementsAre(AllOf(HasSubstr("the learning rates differ"), HasSubstr("gave 0.25"))));
}

TEST_F(Guards, AreSilentWhileARankHasJoinedAndCompareAllAfterwards) {
  EXPECT_THAT(check_replicas(rank == 0 ? 1 : 4), IsEmpty());
  ASSERT_OK(roundel_join(ROUNDEL_GLOBAL_PROCESS_SET, ROUNDEL_NO_TIMEOUT, nullptr));
  if (rank == 0) second.values.back() = 0;
  EXPECT_THAT(check_replicas(kLag),
              ElementsAre(HasSubstr("step 5: replicas of \"second\" differ")));
}

TEST_F(Guards, NameTheSourceOfANan) {
  const float value = rank == 1 ? std::numeric_limits<float>::quiet_NaN() : 1;
  EXPECT_THAT(reduce_with(value),
              ElementsAre(AllOf(HasSubstr("step 3: the gradient of \"p1\" is not finite"),
                                HasSubstr("NaN or infinite on rank 1 ("))));
  EXPECT_THAT(reduce_with(value, /*is_loss_scaled=*/true), IsEmpty());
}

TEST_F(Guards, TellAnOverflowFromLargeValuesThatCancel) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  EXPECT_THAT(reduce_with(kLargest / (static_cast<float>(size) - 0.5F)),
              ElementsAre(HasSubstr("\"p1\" is not finite: the sum overflowed")));
  EXPECT_THAT(reduce_with(rank > 1 ? 0 : kLargest * static_cast<float>(2 * rank - 1)), IsEmpty());
}

}  // namespace
}  // namespace roundel
