// Tests of groups, and of the calls that torch.distributed needs. They also run on a GPU.

#include "test/support/groups.h"

#include <gmock/gmock.h>

#include <set>

namespace roundel {
namespace {

using testing::Each;
using testing::HasSubstr;

class Groups : public JobTest {
 protected:
  using Integers = Tensor<std::int64_t>;

  /// More than the staging memory holds.
  static constexpr std::int64_t kLength = 1500;
  /// Enough for a CUDA call to be negotiated, to become a plan, and to be launched as one.
  static constexpr int kRepeats = 3;

  void SetUp() override {
    JobTest::SetUp();
    group = make_group();
    ASSERT_GE(group, ROUNDEL_FIRST_GROUP) << last_message();
  }

  static Integers filled(std::int64_t value, std::int64_t length = kLength) {
    return Integers::of({length}, [=](int) { return value; });
  }

  /// Part m is full of `value(m)`.
  template <typename Value>
  [[nodiscard]] Integers with_parts(Value value) const {
    return Integers::of({size, kLength}, [&](int i) { return value(i / kLength); });
  }

  std::int32_t group = -1;
};

TEST_F(Groups, RunCallsOnOneTensorInOrder) {
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    Integers tensor = filled(rank + 1);
    const roundel_tensor view = tensor.view();
    const roundel_request sum = group_request(group, ROUNDEL_ALLREDUCE, view);
    const std::array handles{submit(sum), submit(sum),
                             submit(group_request(group, ROUNDEL_BROADCAST, view, size - 1)),
                             submit(sum)};
    for (const roundel_handle handle : handles) ASSERT_OK(roundel_wait(handle, ROUNDEL_NO_TIMEOUT));
    EXPECT_THAT(tensor.values, Each((rank_sum() + size) * size * size));
  }
}

TEST_F(Groups, ReduceToTheRootAlone) {
  for (int root = 0; root < size; ++root) {
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      Integers tensor = filled(rank + 1);
      ASSERT_OK(run(group_request(group, ROUNDEL_REDUCE, tensor.view(), root)));
      EXPECT_THAT(tensor.values, Each(rank == root ? rank_sum() + size : rank + 1));
    }
  }
}

TEST_F(Groups, GatherAndScatter) {
  const int root = size / 2;
  Integers own = filled(10 + rank);
  Integers whole = with_parts([](auto) { return -1; });
  const roundel_tensor own_view = own.view();
  const roundel_tensor whole_view = whole.view();
  roundel_request gather = group_request(group, ROUNDEL_GATHER, own_view, root);
  gather.outputs = rank == root ? &whole_view : nullptr;
  ASSERT_OK(run(gather));
  EXPECT_TRUE(whole == with_parts([&](auto member) { return rank == root ? 10 + member : -1; }));

  std::ranges::fill(own.values, -1);
  roundel_request scatter = group_request(group, ROUNDEL_SCATTER, whole_view, root);
  scatter.inputs = rank == root ? &whole_view : nullptr;
  scatter.outputs = &own_view;
  ASSERT_OK(run(scatter));
  EXPECT_THAT(own.values, Each(10 + rank));
}

TEST_F(Groups, AllgatherIntoTheTensorThatHoldsTheInput) {
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    Integers whole = with_parts([&](auto member) { return member == rank ? rank + repeat : -1; });
    const roundel_tensor output = whole.view();
    roundel_tensor input = output;
    input.data = whole.values.data() + (rank * kLength);
    input.ndim = 1;
    input.shape = &kLength;
    roundel_request request = group_request(group, ROUNDEL_ALLGATHER, input);
    request.outputs = &output;
    ASSERT_OK(run(request));
    EXPECT_TRUE(whole == with_parts([&](auto member) { return member + repeat; }));
  }
}

TEST_F(Groups, TakePartsOfDifferentSizes) {
  std::vector<Integers> parts;
  std::vector<roundel_tensor> views;
  parts.reserve(static_cast<std::size_t>(size));
  for (int member = 0; member < size; ++member)
    views.push_back(parts.emplace_back(filled(-1, 700LL * member)).view());
  Integers own = filled(rank, 700LL * rank);
  const roundel_tensor own_view = own.view();

  roundel_request gather = group_request(group, ROUNDEL_ALLGATHER, own_view);
  gather.output_parts = views.data();
  gather.output_part_count = views.size();
  ASSERT_OK(run(gather));
  for (int member = 0; const Integers& part : parts) EXPECT_THAT(part.values, Each(member++));

  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    roundel_request scatter = group_request(group, ROUNDEL_REDUCESCATTER, own_view);
    scatter.inputs = nullptr;
    scatter.input_parts = views.data();
    scatter.input_part_count = views.size();
    scatter.outputs = &own_view;
    std::ranges::fill(own.values, -1);
    ASSERT_OK(run(scatter));
    EXPECT_THAT(own.values, Each(rank * size));
  }
}

TEST_F(Groups, CombineBits) {
  const std::int64_t all_ranks = (1 << size) - 1;
  for (const auto& [op, expected] :
       {std::pair(ROUNDEL_BIT_OR, 256 | all_ranks),
        std::pair(ROUNDEL_BIT_AND, std::int64_t{size == 1 ? 257 : 256}),
        std::pair(ROUNDEL_BIT_XOR, (std::int64_t{size % 2} * 256) | all_ranks)}) {
    Integers tensor = filled(256 | (1 << rank));
    const roundel_tensor view = tensor.view();
    roundel_request request = group_request(group, ROUNDEL_ALLREDUCE, view);
    request.op = op;
    ASSERT_OK(run(request));
    EXPECT_THAT(tensor.values, Each(expected));
  }
}

TEST_F(Groups, ReceiveFromAnyRank) {
  Integers tensor = filled(rank);
  const roundel_tensor view = tensor.view();
  if (rank != 0) {
    ASSERT_OK(run(group_request(group, ROUNDEL_SEND, view)));
    return;
  }
  std::set<std::int32_t> senders{0};
  for (int count = 1; count < size; ++count) {
    std::int32_t source = -1;
    roundel_request request = group_request(group, ROUNDEL_RECV, view);
    request.source = &source;
    ASSERT_OK(run(request));
    EXPECT_THAT(tensor.values, Each(source));
    senders.insert(source);
  }
  EXPECT_EQ(senders.size(), size);
}

TEST_F(Groups, AreCreatedByTheirMembersAlone) {
  const int first = size / 2;
  if (rank < first) {
    EXPECT_EQ(make_group(first), -1);
    EXPECT_THAT(last_message(), HasSubstr("is not one of its ranks"));
    return;
  }
  const std::int32_t upper = make_group(first);
  Integers tensor = filled(1);
  ASSERT_OK(run(group_request(upper, ROUNDEL_ALLREDUCE, tensor.view())));
  EXPECT_THAT(tensor.values, Each(size - first));
}

TEST_F(Groups, FailTheCallsThatNeedARankThatHasDestroyedThem) {
  Integers tensor = filled(1);
  const roundel_tensor view = tensor.view();
  const roundel_request request = group_request(group, ROUNDEL_ALLREDUCE, view);
  if (rank != size - 1) {
    EXPECT_EQ(run(request), ROUNDEL_PEER_LOST);
    EXPECT_EQ(last_ranks(), std::vector{size - 1});
    ASSERT_OK(barrier());
  }
  ASSERT_OK(roundel_group_destroy(group));
  EXPECT_EQ(run(request), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(last_message(), HasSubstr("has been destroyed"));
  if (rank == size - 1) {
    ASSERT_OK(barrier());
  }
  EXPECT_NE(make_group(), group);
}

}  // namespace
}  // namespace roundel
