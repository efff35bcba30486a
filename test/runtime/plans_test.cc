// Plans, on the CPU and on CUDA alike.

#include "test/support/plans.h"

#include <gmock/gmock.h>

namespace roundel {
namespace {

using testing::HasSubstr;
using Floats = Tensor<float>;

class Plans : public JobTest {
 protected:
  static Floats filled(int value, std::int64_t length = 3000) {
    return Floats::of({length}, [&](int) { return value; });
  }
};

TEST_F(Plans, RunOnOtherTensorsAtEachLaunch) {
  const std::int64_t length = 3000;
  const roundel_tensor type{sizeof(roundel_tensor), nullptr, ROUNDEL_FLOAT32, 1, &length};
  const TestPlan sum = make_plan(request_for(ROUNDEL_ALLREDUCE, type));
  roundel_request request = request_for(ROUNDEL_BROADCAST, type);
  request.root = size - 1;
  const TestPlan broadcast = make_plan(request);
  const TestPlan scatter = make_plan(request_for(ROUNDEL_REDUCESCATTER, type));
  ASSERT_TRUE(sum && broadcast && scatter) << last_message();

  for (int step = 0; step < 3; ++step) {
    Floats summed = filled(rank + step);
    Floats copied = filled(rank + step);
    Floats share = filled(-1, length / size + (rank < length % size ? 1 : 0));
    const roundel_tensor input = copied.view();
    const roundel_tensor output = share.view();
    ASSERT_OK(launch(sum, summed));
    ASSERT_OK(launch(broadcast, copied));
    ASSERT_OK(roundel_plan_launch(scatter.get(), &input, &output, test_stream()));
    ASSERT_OK(barrier());
    EXPECT_TRUE(summed == filled(rank_sum() + size * step));
    EXPECT_TRUE(copied == filled(size - 1 + step));
    EXPECT_TRUE(share == filled(size * (size - 1 + step), share.shape[0]));
  }
}

TEST_F(Plans, NameAMismatchAtCreationAndRefuseOtherTensorsAtLaunch) {
  Floats tensor = filled(1);
  Floats shorter = filled(1, 5);
  if (size > 1) {
    EXPECT_FALSE(plan_sum(rank == 1 ? shorter : tensor, "w"));
    EXPECT_THAT(last_message(), HasSubstr("allreduce \"w\": shapes differ"));

    const roundel_tensor view = tensor.view();
    const roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, "w");
    EXPECT_FALSE(rank == 1 ? run(request) == ROUNDEL_OK : make_plan(request) != nullptr);
    EXPECT_THAT(last_message(), testing::ContainsRegex("uses differ: .*gave a single call"));
  }
  const roundel_tensor view = tensor.view();
  EXPECT_FALSE(make_plan(request_for(ROUNDEL_ALLTOALL, view)));
  EXPECT_THAT(last_message(), HasSubstr("can be a plan"));

  const TestPlan plan = plan_sum(tensor, "w");
  EXPECT_EQ(launch(plan, shorter), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(last_message(), HasSubstr("an input is float32 [5] but must be float32 [3000]"));
  EXPECT_EQ(roundel_plan_launch(nullptr, &view, nullptr, nullptr), ROUNDEL_INVALID_ARGUMENT);
}

TEST_F(Plans, NeedEveryMember) {
  if (size == 1) GTEST_SKIP() << "it needs a peer";
  Floats tensor = filled(1);
  if (rank != 1) {
    EXPECT_FALSE(plan_sum(tensor));
    EXPECT_THAT(last_message(), testing::ContainsRegex("rank 1 .* called join"));
  }
  ASSERT_OK(roundel_join(ROUNDEL_GLOBAL_PROCESS_SET, ROUNDEL_NO_TIMEOUT, nullptr));
}

TEST_F(Plans, EndWithAnAbortOrAShutdown) {
  Floats tensor = filled(1);
  TestPlan plan = plan_sum(tensor);
  abort_on_all();
  EXPECT_EQ(roundel_check(), ROUNDEL_ABORTED);
  EXPECT_EQ(launch(plan, tensor), ROUNDEL_ABORTED);
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  ASSERT_OK(roundel_check());
  EXPECT_EQ(launch(plan, tensor), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(last_message(), HasSubstr("create it again"));

  plan = plan_sum(tensor);
  ASSERT_OK(launch(plan, tensor));
  ASSERT_OK(barrier());
  EXPECT_TRUE(tensor == filled(size));
  ASSERT_OK(roundel_shutdown());
  ASSERT_OK(roundel_init(nullptr));
  EXPECT_EQ(launch(plan, tensor), ROUNDEL_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace roundel
