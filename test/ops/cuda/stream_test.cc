// Tests of stream ordering, of launch and allocation counts, and of rejected CUDA tensors.

#include <optional>
#include <thread>

#include "test/ops/cuda/gpu.h"

namespace roundel {
namespace {

using testing::HasSubstr;

class GpuStream : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    // Create the communicator first: creation may wait for the device, which these tests block.
    if (!IsSkipped()) expect_working();
  }

  /// Allreduces `count` tensors of three elements, placed 16 bytes apart, as one group.
  void sum_group(std::size_t count, Floats& memory) const {
    const std::int64_t length = 3;
    std::vector<roundel_tensor> views;
    for (std::size_t i = 0; i < count; ++i) {
      views.push_back({sizeof(roundel_tensor), &memory.values[4 * i], ROUNDEL_FLOAT32, 1, &length});
    }
    std::ranges::fill(memory.values, static_cast<float>(rank));
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, views.front());
    request.count = count;
    request.postscale = 2;
    ASSERT_OK(run(request));
    EXPECT_EQ(memory.values[4 * count - 2], static_cast<float>(2 * rank_sum()));
    EXPECT_EQ(memory.values[4 * count - 1], static_cast<float>(rank));
  }
};

TEST_F(GpuStream, RunsBetweenProducerAndConsumerWithoutBlockingTheHost) {
  const Floats input = filled_with_rank();
  Floats tensor = Floats::of({1000}, [](int) { return -1; });
  Floats result = tensor;
  CUstream consumer = gpu->new_stream();
  {
    const Gate gate(stream);
    // The name can be reused at once, although the GPU has not run anything yet.
    for (int step = 0; step < 3; ++step) {
      copy(tensor, input, stream);
      ASSERT_OK(roundel_wait_on_stream(submit_sum(tensor, "w"), consumer, ROUNDEL_NO_TIMEOUT));
    }
    copy(result, tensor, consumer);
    ASSERT_OK(sync_on_cpu());
    EXPECT_EQ(gpu->cuda.cuStreamQuery(consumer), CUDA_ERROR_NOT_READY);
  }
  ASSERT_EQ(gpu->cuda.cuStreamSynchronize(consumer), CUDA_SUCCESS);
  expect_sum(result);
}

TEST_F(GpuStream, PollAndBarrierWaitForTheGpu) {
  Floats tensor = filled_with_rank();
  Gate gate(stream);
  const roundel_handle sum = submit_sum(tensor);
  ASSERT_OK(sync_on_cpu());
  int done = 1;
  ASSERT_OK(roundel_poll(sum, &done));
  EXPECT_EQ(done, 0);

  const std::jthread opener([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    gate.open();
  });
  ASSERT_OK(barrier());
  expect_sum(tensor);
  ASSERT_OK(roundel_wait(sum, ROUNDEL_NO_TIMEOUT));
}

TEST_F(GpuStream, WaitsForEarlierUsesOfAllocatedOutputs) {
  Floats input = filled_with_rank();
  struct Cache {
    CUstream stream;
    Floats stale;
    Floats memory;
  } cache{stream, Floats::of({1000L * size}, [](int) { return -1; })};
  cache.memory = cache.stale;
  const roundel_tensor view = input.view();
  roundel_request request = request_for(ROUNDEL_ALLGATHER, view);
  request.context = &cache;
  // Like a caching allocator, this returns memory that work on the stream has yet to write.
  request.allocate = [](void* context, std::size_t, const roundel_tensor*) -> void* {
    Cache& own = *static_cast<Cache*>(context);
    TestGpu::get().with_context([&] { copy(own.memory, own.stale, own.stream); });
    return own.memory.values.data();
  };
  ASSERT_OK(run(request));
  EXPECT_TRUE(cache.memory == Floats::of({1000L * size}, [](int i) { return i / 1000; }));
}

TEST_F(GpuStream, GathersWithoutWaitingForLaterWorkIfOutputsComeFromAnotherStream) {
  Floats input = filled_with_rank();
  Floats output = Floats::of({1000L * size}, [](int) { return -1; });
  struct Context {
    CUstream stream;
    float* memory;
    std::optional<Gate> later_work;
  } context{stream, output.values.data()};
  const roundel_tensor view = input.view();
  roundel_request request = request_for(ROUNDEL_ALLGATHER, view);
  request.context = &context;
  request.allocation_stream = gpu->new_stream();
  request.allocate = [](void* given, std::size_t, const roundel_tensor*) -> void* {
    Context& own = *static_cast<Context*>(given);
    TestGpu::get().with_context([&] { own.later_work.emplace(own.stream); });
    return own.memory;
  };
  ASSERT_OK(run(request));
  EXPECT_EQ(gpu->cuda.cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  context.later_work.reset();
  synchronize();
  EXPECT_TRUE(output == Floats::of({1000L * size}, [](int i) { return i / 1000; }));
}

TEST_F(GpuStream, FinishesLaunchedWorkAtShutdown) {
  Floats tensor = filled_with_rank();
  ASSERT_OK(roundel_wait_on_stream(submit_sum(tensor), stream, ROUNDEL_NO_TIMEOUT));
  ASSERT_OK(sync_on_cpu());
  restart();
  expect_sum(tensor);
  expect_working();
}

TEST_F(GpuStream, PacksAndUnpacksInOneKernelEachAndAllocatesNothing) {
  Floats memory = Floats::of({4000}, [](int) { return 0; });
  Floats large = Floats::of({10'000}, [](int) { return 0; });
  sum_group(1000, memory);
  if (gpu->mocks == nullptr) GTEST_SKIP() << "only the mocks count";
  const mock::Controls& counts = *gpu->mocks;
  const int allocations = counts.allocations;
  const int events = counts.events;
  const int kernels = counts.kernels;
  const int launches = counts.nccl_launches;
  constexpr int kSteps = 20;
  for (int step = 0; step < kSteps; ++step) {
    sum_group(384, memory);
    ASSERT_OK(run(request_for(ROUNDEL_ALLREDUCE, large.view())));  // Needs no kernel.
  }
  EXPECT_EQ(counts.kernels - kernels, 2 * kSteps);
  EXPECT_EQ(counts.nccl_launches - launches, 2 * kSteps);
  EXPECT_EQ(counts.allocations, allocations);
  // A batch may return its events to the pool just after the next batch has taken new ones.
  EXPECT_LE(counts.events - events, 3);
}

TEST_F(GpuStream, KeepsCpuAndCudaTensorsApart) {
  std::vector<Floats> tensors(20, filled_with_rank());
  std::vector<roundel_handle> handles(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const roundel_tensor view = tensors[i].view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view);
    request.device = i % 2 == 0 ? ROUNDEL_CPU : ROUNDEL_CUDA;
    ASSERT_OK(roundel_submit(&request, &handles[i]));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    ASSERT_OK(roundel_wait(handles[i], ROUNDEL_NO_TIMEOUT));
    expect_sum(tensors[i]);
  }
  if (size == 1) return;
  const roundel_tensor view = tensors.front().view();
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, "x");
  if (rank == 0) request.device = ROUNDEL_CPU;
  ASSERT_EQ(run(request), ROUNDEL_MISMATCH);
  EXPECT_THAT(last_message(), testing::ContainsRegex("\"x\": devices differ: .*rank 0 .*gave CPU"));
  expect_working();
}

TEST_F(GpuStream, RejectsInvalidPointersDevicesAndStreams) {
  Floats tensor = filled_with_rank();
  const auto rejection = [&](auto corrupt) {
    roundel_tensor view = tensor.view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, "x");
    corrupt(request, view);
    return run(request) == ROUNDEL_INVALID_ARGUMENT ? last_message() : "accepted";
  };
  std::vector<float> on_host(1000);
  EXPECT_THAT(rejection([&](auto&, auto& t) { t.data = on_host.data(); }), HasSubstr("not CUDA's"));
  EXPECT_THAT(rejection([](auto&, auto& t) { t.data = static_cast<char*>(t.data) + 2; }),
              HasSubstr("must be multiples of 4"));
  EXPECT_THAT(rejection([](auto& r, auto&) { ++r.device_index; }), HasSubstr("A rank has one GPU"));
  EXPECT_THAT(rejection([](auto& r, auto&) { r.device_index = -1; }),
              HasSubstr("device_index is -1"));
  EXPECT_THAT(rejection([](auto& r, auto&) {
                r.collective = ROUNDEL_ALLGATHER, r.stream = CU_STREAM_PER_THREAD;
              }),
              HasSubstr("per-thread"));
  expect_working();
}

TEST_F(GpuStream, AbortsSeveralCommunicatorsAndRecreatesThemAfterReset) {
  if (size == 1) GTEST_SKIP() << "it needs a peer to wait for";
  // With two ranks, a set of both would be the global set.
  const std::vector<std::int32_t> ranks = size > 2 ? std::vector{0, 1} : std::vector{1};
  std::int32_t set = 0;
  ASSERT_OK(roundel_add_process_set({ranks.data(), ranks.size()}, &set));
  const bool is_member = std::ranges::count(ranks, rank) != 0;
  Floats first = filled_with_rank();
  Floats second = filled_with_rank();
  if (is_member) {
    ASSERT_OK(roundel_wait(submit_sum(first, "first", set), ROUNDEL_NO_TIMEOUT));
  }
  ASSERT_OK(barrier());

  // Rank 0's kernels never start, so the other ranks' kernels wait for it.
  std::optional<Gate> gate;
  if (rank == 0) gate.emplace(stream);
  const roundel_handle in_set = is_member ? submit_sum(first, "first", set) : 0;
  const roundel_handle in_all = submit_sum(second, "second");
  ASSERT_THAT(sync_on_cpu(), testing::AnyOf(ROUNDEL_OK, ROUNDEL_ABORTED));
  if (rank == 0) {
    ASSERT_OK(roundel_abort("on purpose"));
    roundel_value* value = nullptr;
    ASSERT_OK(roundel_store_get("rank 1 is free", ROUNDEL_NO_TIMEOUT, &value));
    roundel_value_free(value);
    gate.reset();
  }
  ASSERT_EQ(roundel_wait(in_all, ROUNDEL_NO_TIMEOUT), ROUNDEL_ABORTED);
  EXPECT_THAT(last_message(), HasSubstr("on purpose"));
  if (is_member) roundel_wait(in_set, ROUNDEL_NO_TIMEOUT);
  if (rank == 1) {
    // Rank 1 aborted without rank 0's help, and may free its tensor.
    EXPECT_TRUE(gpu->mocks == nullptr || gpu->mocks->communicators_open == 0);
    second = {};
    float anything = 0;
    roundel_value value{ROUNDEL_VALUE_ARRAY, ROUNDEL_TENSOR_INIT};
    value.tensor.data = &anything;
    ASSERT_OK(roundel_store_set("rank 1 is free", &value));
  }
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  if (gpu->mocks != nullptr) {
    EXPECT_EQ(gpu->mocks->communicators_open, 0);
  }
  expect_working();
}

TEST_F(GpuStream, ABindingWithoutCudaFindsTheStreamsGpuAndCopiesInStreamOrder) {
  std::int32_t index = -1;
  ASSERT_OK(roundel_stream_device(stream, &index));
  EXPECT_EQ(index, gpu->index);
  EXPECT_EQ(roundel_stream_device(nullptr, &index), ROUNDEL_INVALID_ARGUMENT);

  const std::vector<float> given{1, 2, 3};
  std::vector<float> returned(3);
  Floats first = Floats::of({3}, [](int) { return 0; });
  Floats second = Floats::of({3}, [](int) { return 0; });
  ASSERT_OK(roundel_stream_copy(first.values.data(), given.data(), 12, index, stream));
  copy(second, first, stream);
  ASSERT_OK(roundel_stream_copy(returned.data(), second.values.data(), 12, index, stream));
  EXPECT_EQ(returned, given);
}

}  // namespace
}  // namespace roundel
