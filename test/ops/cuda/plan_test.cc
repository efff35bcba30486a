// Tests of CUDA plans and graphs.

#include <gmock/gmock.h>

#include <optional>
#include <thread>

#include "test/ops/cuda/gpu.h"
#include "test/support/plans.h"

namespace roundel {
namespace {

using testing::ContainsRegex;
using testing::Each;
using testing::HasSubstr;

/// The ranks take turns through the store, which needs no collective.
void post(const std::string& key) {
  float anything = 0;
  roundel_value value{ROUNDEL_VALUE_ARRAY, ROUNDEL_TENSOR_INIT};
  value.tensor.data = &anything;
  ASSERT_OK(roundel_store_set(key.c_str(), &value));
}

void await(const std::string& key) {
  roundel_value* value = nullptr;
  ASSERT_OK(roundel_store_get(key.c_str(), ROUNDEL_NO_TIMEOUT, &value));
  roundel_value_free(value);
}

class GpuPlan : public GpuTest {};

TEST_F(GpuPlan, LaunchesWithoutTheOtherRanksAndAllocatesNothing) {
  const Floats input = filled_with_rank();
  Floats tensor = input;
  const TestPlan plan = plan_sum(tensor);
  const int allocations = gpu->mocks != nullptr ? gpu->mocks->allocations.load() : 0;

  if (rank != 0) await("rank 0 has launched");
  for (int step = 0; step < 10; ++step) {
    copy(tensor, input, stream);
    ASSERT_OK(launch(plan, tensor));
  }
  if (rank == 0) post("rank 0 has launched");
  ASSERT_OK(barrier());
  EXPECT_TRUE(gpu->mocks == nullptr || gpu->mocks->allocations == allocations);
  expect_sum(tensor);
}

TEST_F(GpuPlan, FollowsLaunchesOnOtherStreamsAndNegotiatedWork) {
  // Two tensors pass through the staging buffer, which the launches share.
  std::array tensors{filled_with_rank(), filled_with_rank(), filled_with_rank(),
                     filled_with_rank()};
  std::array views{tensors[0].view(), tensors[1].view(), tensors[2].view(), tensors[3].view()};
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, views[0]);
  request.count = 2;
  const TestPlan plan = make_plan(request);
  expect_working();

  Floats negotiated = filled_with_rank();
  CUstream other = gpu->new_stream();
  Gate gate(stream);
  ASSERT_OK(roundel_wait_on_stream(submit_sum(negotiated), stream, ROUNDEL_NO_TIMEOUT));
  ASSERT_OK(roundel_plan_launch(plan.get(), views.data(), nullptr, other));
  ASSERT_OK(roundel_plan_launch(plan.get(), &views[2], nullptr, gpu->new_stream()));
  ASSERT_OK(sync_on_cpu());
  EXPECT_EQ(gpu->cuda.cuStreamQuery(other), CUDA_ERROR_NOT_READY);
  gate.open();
  ASSERT_OK(barrier());
  for (const Floats& tensor : tensors) expect_sum(tensor);
}

TEST_F(GpuPlan, IsCapturedAndReplayedAsIsAnOrdinaryCall) {
  const Floats input = filled_with_rank();
  Floats planned = input;
  Floats called = input;
  const TestPlan plan = plan_sum(planned);
  const Graph graph(stream, [&] {
    copy(planned, input, stream);
    copy(called, input, stream);
    ASSERT_OK(launch(plan, planned));
    ASSERT_OK(roundel_wait_on_stream(submit_sum(called, "loss"), stream, ROUNDEL_NO_TIMEOUT));
  });
  synchronize();
  EXPECT_TRUE(planned == input && called == input);

  for (int step = 0; step < 3; ++step) graph.replay();
  synchronize();
  ASSERT_OK(barrier());
  expect_sum(planned);
  expect_sum(called);
  expect_working();
}

TEST_F(GpuPlan, RefusesToCaptureWhatNeedsTheHost) {
  Floats tensor = filled_with_rank();
  const roundel_tensor view = tensor.view();
  const Graph graph(stream, [&] {
    roundel_request request = request_for(ROUNDEL_ALLGATHER, view);
    request.allocate = &Floats::allocate;
    EXPECT_EQ(run(request), ROUNDEL_INVALID_ARGUMENT);
    EXPECT_THAT(last_message(), HasSubstr("can be a plan or part of a CUDA graph"));
    request.collective = ROUNDEL_ALLREDUCE;
    request.op = ROUNDEL_ADASUM;
    EXPECT_EQ(run(request), ROUNDEL_INVALID_ARGUMENT);
    EXPECT_THAT(last_message(), HasSubstr("NCCL cannot compute this Adasum"));
  });
  expect_working();
}

TEST_F(GpuPlan, ServesTheReducerOnceStepsRepeat) {
  const std::vector<std::size_t> all{2, 1, 0};
  TestReducer reducer(all.size(), /*share_buckets=*/false);
  for (int step = 0; step < 3; ++step) ASSERT_OK(reducer.round(all));
  synchronize();
  if (gpu->mocks == nullptr) GTEST_SKIP() << "only the mocks count";
  EXPECT_EQ(gpu->mocks->communicators_open, 2);

  // The host does not wait for the GPU, and each bucket is one NCCL call, never fused with another.
  reducer.fill(all, rank);
  const int launches = gpu->mocks->nccl_launches;
  Gate gate(stream);
  ASSERT_OK(reducer.round(all));
  EXPECT_EQ(gpu->mocks->nccl_launches - launches, 3);
  gate.open();
  EXPECT_THAT(reducer.results(), Each(rank_sum()));
}

TEST_F(GpuPlan, PacksNothingWhereGradientsAreViewsOfTheirBucket) {
  const std::vector<std::size_t> all{2, 1, 0};
  TestReducer reducer(all.size(), /*share_buckets=*/true);
  reducer.gradients[2].shape = {99};  // It arrives first, and must come last.
  for (int step = 0; step < 3; ++step) ASSERT_OK(reducer.round(all));
  synchronize();
  const auto count_kernels = [&] { return gpu->mocks != nullptr ? gpu->mocks->kernels.load() : 0; };
  int before = count_kernels();
  ASSERT_OK(reducer.round(all));
  synchronize();
  const int with_packing = count_kernels() - before;

  // The ranks need not agree on this.
  Floats flat = Floats::of({300}, [&](int i) { return rank + i; });
  reducer.fill(all, rank);
  if (rank == 0) reducer.move_into(flat);
  before = count_kernels();
  ASSERT_OK(reducer.round(all));
  synchronize();
  if (rank != 0) return;
  EXPECT_TRUE(gpu->mocks == nullptr || count_kernels() - before == with_packing - 2);
  const int others = rank_sum();
  const std::array factors{2, 1, 3};
  EXPECT_TRUE(flat == Floats::of({300}, [&](int i) {
                return i == 299 ? i : i + others * factors.at(static_cast<std::size_t>(i / 100));
              }));
}

TEST_F(GpuPlan, DoesNotServeAReducerThatHasOtherOperationsBetweenItsGradients) {
  TestReducer reducer(2, /*share_buckets=*/false);
  for (int step = 0; step < 6; ++step) {
    ASSERT_OK(reducer.ready(1));
    expect_working();
    ASSERT_OK(reducer.round({0}));
  }
  synchronize();
  EXPECT_TRUE(gpu->mocks == nullptr || gpu->mocks->communicators_open == 1);
}

TEST_F(GpuPlan, ComesBeforeANewGradientEvenWhereItsBucketIsNotFull) {
  TestReducer reducer(3, /*share_buckets=*/true);
  for (int step = 0; step < 4; ++step) ASSERT_OK(reducer.round({1, 0}));
  // Rank 0 cannot launch the plan before the agreement, and the others can.
  const auto own = rank == 0 ? std::vector{1UL, 2UL} : std::vector{1UL, 0UL, 2UL};
  reducer.fill(own, 1);
  ASSERT_OK(reducer.round(own));
  EXPECT_THAT(reducer.results(), testing::ElementsAre(size - 1, size, size));
}

TEST_F(GpuPlan, KeepsItsPlaceBeforeAnOperationThatALateRankAddsToTheRound) {
  TestReducer reducer(2, /*share_buckets=*/false);
  for (int step = 0; step < 4; ++step) ASSERT_OK(reducer.round({1, 0}));
  reducer.fill({1, 0}, rank);
  if (rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  ASSERT_OK(reducer.ready(1));
  expect_working();
  ASSERT_OK(reducer.round({0}));
  EXPECT_THAT(reducer.results(), Each(rank_sum()));
}

TEST_F(GpuPlan, DoesNotServeAReducerWhoseOpRunsOnTheHost) {
  TestReducer reducer(1, /*share_buckets=*/true, ROUNDEL_ADASUM);
  for (int step = 0; step < 5; ++step) ASSERT_OK(reducer.round({0}));
  synchronize();
  EXPECT_TRUE(gpu->mocks == nullptr || gpu->mocks->communicators_open == 1);
}

TEST_F(GpuPlan, LetsAGraphHoldARoundOfTheReducerAfterAnyWarmUp) {
  const std::vector<std::size_t> all{2, 1, 0};
  for (const int warm_up : {0, 1, 4}) {
    TestReducer reducer(all.size(), /*share_buckets=*/warm_up == 1);
    for (int step = 0; step < warm_up; ++step) ASSERT_OK(reducer.round(all));
    synchronize();
    const Graph graph(stream, [&] { ASSERT_OK(reducer.round(all)); });
    for (int step = 0; step < 3; ++step) {
      reducer.fill(all, rank + step);
      graph.replay();
      EXPECT_THAT(reducer.results(), Each(rank_sum() + size * step));
    }
    reducer.fill(all, rank);
    ASSERT_OK(reducer.round(all));
    EXPECT_THAT(reducer.results(), Each(rank_sum()));
  }
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment between two calls.
class GpuPlanFault : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped() && size == 1) GTEST_SKIP() << "it needs a peer";
  }

  /// Blocks as `loss.item()` would, and then as a program that checks before its next replay.
  static roundel_status await_error() {
    synchronize();
    while (roundel_check() == ROUNDEL_OK) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return roundel_check();
  }
};

TEST_F(GpuPlanFault, ABarrierNamesTheRankThatLaunchedAnotherPlan) {
  Floats tensor = filled_with_rank();
  const TestPlan usual = plan_sum(tensor, "usual");
  const TestPlan other = plan_sum(tensor, "other");
  ASSERT_OK(launch(rank == 1 ? other : usual, tensor));
  EXPECT_EQ(barrier(), ROUNDEL_ABORTED);
  EXPECT_THAT(last_message(),
              ContainsRegex("different plans.*rank 1 [^,]* gave allreduce \"other"));
  EXPECT_EQ(last_ranks(), size == 2 ? std::vector({0, 1}) : std::vector({1}));
  synchronize();
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
}

TEST_F(GpuPlanFault, HeartbeatsNameTheRankThatReplayedAnotherGraph) {
  Floats tensor = filled_with_rank();
  {
    const TestPlan first = plan_sum(tensor, "first");
    const TestPlan second = plan_sum(tensor, "second");
    const Graph usual(stream, [&] { ASSERT_OK(launch(first, tensor)); });
    const Graph other(stream, [&] { ASSERT_OK(launch(second, tensor)); });
    for (int step = 0; step < 20; ++step) (rank == 1 && step == 7 ? other : usual).replay();
    EXPECT_EQ(await_error(), ROUNDEL_ABORTED);
    EXPECT_THAT(last_message(), ContainsRegex("rank 1 [^,]* gave allreduce \"second"));
    // The graphs still exist, and NCCL waits for them, but the reset does not.
    ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  }
  expect_working();
}

TEST_F(GpuPlanFault, NamesTheRankThatStopsLaunching) {
  Floats tensor = filled_with_rank();
  ::setenv("ROUNDEL_NCCL_TIMEOUT", gpu->mocks != nullptr ? "2" : "10", 1);
  restart();
  ::unsetenv("ROUNDEL_NCCL_TIMEOUT");
  const TestPlan plan = plan_sum(tensor, "w");
  for (int step = 0; step < (rank == 1 ? 2 : 3); ++step) ASSERT_OK(launch(plan, tensor));
  EXPECT_EQ(await_error(), ROUNDEL_ABORTED);
  EXPECT_THAT(last_message(),
              ContainsRegex("the GPU of rank 1 .* has not started allreduce \"w\""));
  EXPECT_EQ(last_ranks(), std::vector{1});
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
}

TEST_F(GpuPlanFault, NamesTheRankThatShutsDownInsteadOfLaunching) {
  for (const int leaver : {1, 0}) {
    Floats tensor = filled_with_rank();
    const TestPlan plan = plan_sum(tensor);
    if (rank != leaver) {
      ASSERT_OK(launch(plan, tensor));
      post("launched " + std::to_string(rank));
      EXPECT_EQ(await_error(), ROUNDEL_PEER_LOST);
      EXPECT_EQ(last_ranks(), std::vector{leaver});
    }
    for (int other = 0; other < size && rank == leaver; ++other) {
      if (other != leaver) await("launched " + std::to_string(other));
    }
    restart();
  }
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace roundel
