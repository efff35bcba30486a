// Tests of how a group turns repeated CUDA calls into plans.

#include <gmock/gmock.h>

#include "test/ops/cuda/gpu.h"
#include "test/support/groups.h"

namespace roundel {
namespace {

class GpuGroup : public GpuTest {
 protected:
  /// Sums as `torch.distributed` does: the stream waits, and the host does not.
  void sum_on_stream(Floats& tensor, std::int32_t group) const {
    ASSERT_OK(
        roundel_wait_on_stream(submit_sum(tensor, nullptr, group), stream, ROUNDEL_NO_TIMEOUT));
  }

  void warm_up(std::int32_t group) const {
    Floats tensor = filled_with_rank();
    for (int call = 0; call < 2; ++call) sum_on_stream(tensor, group);
    synchronize();
  }
};

TEST_F(GpuGroup, LaunchesARepeatedCallWithoutTheOtherRanks) {
  const std::int32_t group = make_group();
  warm_up(group);
  Floats tensor = filled_with_rank();
  if (rank != 0) {
    ASSERT_OK(sync_on_cpu());
  }
  sum_on_stream(tensor, group);
  if (rank == 0) {
    ASSERT_OK(sync_on_cpu());
  }
  synchronize();
  expect_sum(tensor);
}

TEST_F(GpuGroup, KeepsANewCallBetweenRepeatedOnesInOrder) {
  const std::int32_t group = make_group();
  warm_up(group);
  Floats tensor = filled_with_rank();
  const roundel_tensor view = tensor.view();
  roundel_request product = group_request(group, ROUNDEL_ALLREDUCE, view);
  product.postscale = 2;
  Gate gate(stream);
  const std::array handles{submit_sum(tensor, nullptr, group), submit(product),
                           submit_sum(tensor, nullptr, group)};
  gate.open();
  for (const roundel_handle handle : handles) ASSERT_OK(roundel_wait(handle, ROUNDEL_NO_TIMEOUT));
  EXPECT_THAT(tensor.values, testing::Each(2 * rank_sum() * size * size));
}

TEST_F(GpuGroup, IsCapturedWithOrWithoutAWarmUp) {
  for (const bool is_warm : {false, true}) {
    const std::int32_t group = make_group();
    if (is_warm) warm_up(group);
    const Floats input = filled_with_rank();
    Floats tensor = input;
    const Graph graph(stream, [&] {
      copy(tensor, input, stream);
      sum_on_stream(tensor, group);
    });
    for (int step = 0; step < 3; ++step) graph.replay();
    synchronize();
    expect_sum(tensor);
    ASSERT_OK(barrier());
  }
}

TEST_F(GpuGroup, ClosesItsCommunicatorsWhenAllMembersHaveDestroyedIt) {
  if (gpu->mocks == nullptr) GTEST_SKIP() << "only the mocks count";
  expect_working();
  const int before = gpu->mocks->communicators_open;
  const std::int32_t group = make_group();
  warm_up(group);
  EXPECT_GT(gpu->mocks->communicators_open, before);
  ASSERT_OK(roundel_group_destroy(group));
  // The barrier reaches the coordinator after every member's exit.
  ASSERT_OK(barrier());
  expect_working();
  EXPECT_EQ(gpu->mocks->communicators_open, before);
}

}  // namespace
}  // namespace roundel
