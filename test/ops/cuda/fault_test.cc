// Tests of faults that only the mocks can inject, and of the mocks' own checks.

#include <mutex>
#include <thread>

#include "test/ops/cuda/gpu.h"

namespace roundel {
namespace {

using mock::Fault;
using testing::HasSubstr;

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment between two calls.
class GpuFault : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped()) return;
    if (gpu->mocks == nullptr || size == 1) GTEST_SKIP() << "it needs the mocks, and a peer";
    controls = gpu->mocks;
  }

  void TearDown() override {
    GpuTest::TearDown();
    if (controls == nullptr) return;
    // An abort that timed out may still be finishing on its own thread.
    while (!HasFailure() && controls->communicators_open != 0) std::this_thread::yield();
  }

  /// Returns the status of an allreduce during which the last rank has this fault.
  roundel_status sum_with(Fault fault) {
    if (rank == size - 1) controls->fault = fault;
    Floats tensor = filled_with_rank();
    const roundel_status status = run(request_for(ROUNDEL_ALLREDUCE, tensor.view(), "w"));
    controls->fault = Fault::none;
    return status;
  }

  mock::Controls* controls = nullptr;
};

TEST_F(GpuFault, RejectsTwoRanksOnOneGpuUnlessHostIdsDiffer) {
  controls->has_one_gpu = true;
  ASSERT_EQ(sum_with(Fault::none), ROUNDEL_MISMATCH);
  EXPECT_THAT(last_message(),
              testing::ContainsRegex("rank 0 .* and rank 1 .* are on the same GPU"));
  ASSERT_OK(barrier());
  ::setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  restart();
  expect_working();
  ::unsetenv("NCCL_HOSTID");
  controls->has_one_gpu = false;
}

TEST_F(GpuFault, NamesTheRankWhoseNcclDiffersOrIsTooOld) {
  controls->nccl_version = 21'701;
  ASSERT_EQ(sum_with(Fault::none), ROUNDEL_SYSTEM_ERROR);
  EXPECT_THAT(last_message(), HasSubstr("NCCL is too old: this process has loaded 2.17.1"));
  controls->nccl_version = rank == 1 ? 22'703 : 0;
  ASSERT_EQ(sum_with(Fault::none), ROUNDEL_MISMATCH);
  EXPECT_THAT(last_message(), testing::ContainsRegex("NCCL differ: .*rank 1 [^,]* gave 2.27.3"));
  controls->nccl_version = 0;
}

TEST_F(GpuFault, UsesBlockingCallsWithAnOldNcclAndStillAborts) {
  controls->nccl_version = 21'801;
  expect_working();
  if (rank == size - 1) ::setenv("ROUNDEL_NCCL_TIMEOUT", "0.3", 1);
  restart();
  ::unsetenv("ROUNDEL_NCCL_TIMEOUT");
  for (const Fault fault : {Fault::launch_blocks, Fault::kernel_hangs}) {
    // Leaked: the timeout also bounds the wait for the stream, which may then still use them.
    static auto& tensors = *new std::vector<Floats>();
    if (rank == size - 1) controls->fault = fault;
    const roundel_handle handle = submit_sum(tensors.emplace_back(filled_with_rank()), "w");
    ASSERT_EQ(roundel_wait(handle, ROUNDEL_NO_TIMEOUT),
              rank == size - 1 ? ROUNDEL_TIMEOUT : ROUNDEL_ABORTED);
    controls->fault = Fault::none;
    ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  }
  restart();
  expect_working();
  controls->nccl_version = 0;
}

TEST_F(GpuFault, LeavesABlockingInitBehindAtAnAbort) {
  ::setenv("NCCL_COMM_BLOCKING", "1", 1);
  // One rank's init hangs, and that of the others would wait for it, so only it takes part.
  const std::int32_t member = size - 1;
  std::int32_t set = 0;
  ASSERT_OK(roundel_add_process_set({&member, 1}, &set));
  if (rank == member) {
    controls->fault = Fault::init_hangs;
    const int before = controls->communicators_created;
    Floats tensor = filled_with_rank();
    const roundel_handle handle = submit_sum(tensor, "w", set);
    while (controls->communicators_created == before) std::this_thread::yield();
    ASSERT_OK(roundel_abort("on purpose"));
    EXPECT_EQ(roundel_wait(handle, ROUNDEL_NO_TIMEOUT), ROUNDEL_ABORTED);
  }
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  controls->fault = Fault::none;
  expect_working();
  ::unsetenv("NCCL_COMM_BLOCKING");
}

TEST_F(GpuFault, NamesTheRankWhoseStreamIsStuck) {
  ::setenv("ROUNDEL_NCCL_TIMEOUT", "2", 1);
  restart();
  ::unsetenv("ROUNDEL_NCCL_TIMEOUT");
  expect_working();
  Floats tensor = filled_with_rank();
  std::optional<Gate> gate;
  if (rank == 1) gate.emplace(stream);
  const roundel_handle handle = submit_sum(tensor, "w");
  while (roundel_check() == ROUNDEL_OK) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  gate.reset();
  EXPECT_THAT(roundel_wait(handle, ROUNDEL_NO_TIMEOUT),
              testing::AnyOf(ROUNDEL_TIMEOUT, ROUNDEL_ABORTED));
  EXPECT_THAT(last_message(), testing::ContainsRegex("the GPU of rank 1 .* is stuck"));
  EXPECT_EQ(last_ranks(), std::vector{1});
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
}

TEST_F(GpuFault, GivesAProcessSetItsOwnStreamIfNcclOrdersTheLaunches) {
  ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
  expect_working();
  ::unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  const std::int32_t member = 0;
  std::int32_t set = 0;
  ASSERT_OK(roundel_add_process_set({&member, 1}, &set));
  Floats held = filled_with_rank();
  std::optional<Gate> gate;
  roundel_handle in_set = 0;
  if (rank == member) {
    CUstream other = gpu->new_stream();
    gate.emplace(other);
    const roundel_tensor view = held.view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view);
    request.process_set = set;
    request.stream = other;
    ASSERT_OK(roundel_submit(&request, &in_set));
  }
  ASSERT_OK(sync_on_cpu());
  expect_working();  // On one stream, this would wait for the gate forever.
  gate.reset();
  if (rank == member) {
    ASSERT_OK(roundel_wait(in_set, ROUNDEL_NO_TIMEOUT));
  }
}

TEST_F(GpuFault, EndsTheJobOnAnNcclErrorAndNamesItsRank) {
  for (const Fault fault : {Fault::init_fails, Fault::launch_fails}) {
    ASSERT_EQ(sum_with(fault), ROUNDEL_PEER_LOST);
    EXPECT_THAT(last_message(), testing::ContainsRegex("\"w\": rank .* failed: NCCL .* injected"));
    EXPECT_EQ(roundel_last_error()->ranks[0], size - 1);
    EXPECT_EQ(controls->communicators_open, 0);
    restart();
    expect_working();
    ASSERT_OK(barrier());
    restart();
  }
}

TEST_F(GpuFault, AbortsTheJobAtTheDeadlineIfNcclHangs) {
  for (const Fault fault : {Fault::init_hangs, Fault::kernel_hangs, Fault::abort_hangs}) {
    // Only the last rank gets a short timeout. The others keep the default of ten minutes.
    if (rank == size - 1) ::setenv("ROUNDEL_NCCL_TIMEOUT", "0.3", 1);
    restart();
    ::unsetenv("ROUNDEL_NCCL_TIMEOUT");
    // Leaked: the timeout also bounds the wait for the stream, which may then still use them.
    static auto& tensors = *new std::vector<Floats>();
    if (rank == size - 1) controls->fault = fault;
    const roundel_handle handle = submit_sum(tensors.emplace_back(filled_with_rank()), "w");
    ASSERT_EQ(roundel_wait(handle, ROUNDEL_NO_TIMEOUT),
              rank == size - 1 ? ROUNDEL_TIMEOUT : ROUNDEL_ABORTED);
    EXPECT_THAT(last_message(), HasSubstr("NCCL has not finished allreduce \"w\" among ranks 0"));
    ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
    controls->fault = Fault::none;
    ASSERT_OK(barrier());
  }
}

TEST_F(GpuFault, FailsTheNextOperationAfterAnAsynchronousFailure) {
  expect_working();
  if (rank == 0) controls->fault = Fault::network_fails;
  Floats tensor = filled_with_rank();
  const roundel_handle handle = submit_sum(tensor);
  EXPECT_THAT(roundel_wait_on_stream(handle, stream, ROUNDEL_NO_TIMEOUT),
              testing::AnyOf(ROUNDEL_OK, ROUNDEL_PEER_LOST));
  // This blocks as `loss.item()` would, and only the watchdog's abort can end it.
  ASSERT_EQ(gpu->cuda.cuStreamSynchronize(stream), CUDA_SUCCESS);
  EXPECT_EQ(barrier(), ROUNDEL_PEER_LOST);
  EXPECT_THAT(last_message(), testing::ContainsRegex("rank 0 .* failed: NCCL .* a system error"));
  controls->fault = Fault::none;
  restart();
}

TEST_F(GpuFault, ClosesCommunicatorsOfRemovedSetsAndKeepsAtMostTwoAcrossJoins) {
  for (int round = 0; round < 2 * size; ++round) {
    const int idle = round / 2;
    const int before = controls->communicators_created;
    if (rank != idle) {
      Floats tensor = filled_with_rank();
      ASSERT_OK(roundel_wait(submit_sum(tensor), ROUNDEL_NO_TIMEOUT));
      EXPECT_EQ(tensor.values.back(), static_cast<float>(rank_sum() - idle));
    }
    const int made = controls->communicators_created;
    EXPECT_EQ(made - before, rank != idle && round % 2 == 0 ? 1 : 0);
    ASSERT_OK(roundel_join(ROUNDEL_GLOBAL_PROCESS_SET, ROUNDEL_NO_TIMEOUT, nullptr));
    expect_working();
    EXPECT_EQ(controls->communicators_created - made, round == 0 ? 1 : 0);
    EXPECT_LE(controls->communicators_open, 2);
  }
  const int open = controls->communicators_open;
  const std::int32_t member = 1;
  std::int32_t set = 0;
  ASSERT_OK(roundel_add_process_set({&member, 1}, &set));
  if (rank == member) {
    Floats tensor = filled_with_rank();
    ASSERT_OK(roundel_wait(submit_sum(tensor, nullptr, set), ROUNDEL_NO_TIMEOUT));
    EXPECT_EQ(controls->communicators_open, open + 1);
  }
  ASSERT_OK(roundel_remove_process_set(set));
  EXPECT_EQ(controls->communicators_open, open);
}
// NOLINTEND(concurrency-mt-unsafe)

/// Each test breaks a rule on purpose.
class GpuMock : public GpuFault {
 protected:
  void expect_violation(const char* rule, const std::function<void()>& violate) {
    static std::mutex mutex;
    static std::string violations;
    violations.clear();
    controls->on_violation = [](const std::string& violation) {
      const std::scoped_lock lock(mutex);
      violations += violation;
    };
    violate();
    controls->on_violation = nullptr;
    EXPECT_THAT(violations, HasSubstr(rule));
  }
};

TEST_F(GpuMock, DetectsAMissingWaitAndAnEarlyFree) {
  const Floats source = filled_with_rank();
  Floats tensor = filled_with_rank();
  CUstream other = gpu->new_stream();
  copy(tensor, source, stream);
  // Let the copy finish. The check must still fire, because the host has not synchronized.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  expect_violation("released before",
                   [&] { gpu->cuda.cuMemFree(std::bit_cast<CUdeviceptr>(tensor.values.data())); });
  Gate gate(other);
  expect_violation("no event between them", [&] { copy(tensor, source, other); });
  ASSERT_EQ(gpu->cuda.cuStreamSynchronize(stream), CUDA_SUCCESS);
  gate.open();
  ASSERT_EQ(gpu->cuda.cuStreamSynchronize(other), CUDA_SUCCESS);
}

TEST_F(GpuMock, DetectsWhatWouldBreakACapture) {
  const TestTable& cuda = gpu->cuda;
  const Floats source = filled_with_rank();
  Floats tensor = filled_with_rank();
  CUstream other = gpu->new_stream();
  CUevent event = nullptr;
  cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
  const auto expect_in_capture = [&](const char* rule, const std::function<void()>& violate) {
    expect_violation(rule, [&] { const Graph graph(stream, violate); });
  };

  cuda.cuEventRecord(event, other);
  expect_in_capture("crosses the border", [&] { cuda.cuStreamWaitEvent(stream, event, 0); });
  expect_in_capture("unsafe call", [&] { cuda.cuEventQuery(event); });
  expect_in_capture("during its capture", [&] { cuda.cuStreamQuery(stream); });
  expect_in_capture("has been joined", [&] {
    cuda.cuEventRecord(event, stream);
    cuda.cuStreamWaitEvent(other, event, 0);
    copy(tensor, source, other);
  });
  expect_violation("crosses the border", [&] { cuda.cuStreamWaitEvent(other, event, 0); });
  cuda.cuEventDestroy(event);
}

TEST_F(GpuMock, DetectsLaunchesInDifferentOrders) {
  cuda::NcclTable library;
  ASSERT_EQ(library.resolve(::dlopen(cuda::kNcclLibrary, RTLD_NOW)), nullptr);
  const auto wait_ready = [&](ncclComm_t comm) {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress; std::this_thread::yield()) {
      library.ncclCommGetAsyncError(comm, &state);
    }
  };
  std::array<ncclComm_t, 2> comms{};
  for (ncclComm_t& comm : comms) {
    ncclUniqueId id{};
    library.ncclGetUniqueId(&id);
    const std::int64_t length = sizeof(id);
    const roundel_tensor view{sizeof(roundel_tensor), &id, ROUNDEL_UINT8, 1, &length};
    roundel_request request = request_for(ROUNDEL_BROADCAST, view);
    request.device = ROUNDEL_CPU;
    ASSERT_OK(run(request));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    library.ncclCommInitRankConfig(&comm, size, id, rank, &config);
    wait_ready(comm);
  }
  if (rank == 0) std::swap(comms[0], comms[1]);
  Floats tensor = filled_with_rank();
  expect_violation("different orders", [&] {
    for (ncclComm_t comm : comms) {
      float* const data = tensor.values.data();
      library.ncclAllReduce(data, data, 1, ncclFloat32, ncclSum, comm, stream);
      wait_ready(comm);
    }
    gpu->cuda.cuStreamSynchronize(stream);
  });
  for (ncclComm_t comm : comms) library.ncclCommAbort(comm);
}

/// Uses the real NCCL and the driver's stub that the build found. Both load without a GPU.
TEST(RealLibraries, HaveEveryFunctionOfTheTables) {
  const auto missing_from = [](auto table, const char* path) -> std::string {
    void* const library = ::dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return path;
    const char* const missing = table.resolve(library);
    return missing != nullptr ? missing : "";
  };
  EXPECT_EQ(missing_from(cuda::NcclTable(), NCCL_LIBRARY), "");
  EXPECT_EQ(missing_from(TestTable(), CUDA_DRIVER_STUB), "");
  EXPECT_NE(missing_from(cuda::NcclTable(), CUDA_DRIVER_STUB), "");
  EXPECT_EQ(roundel_nccl_built(), NCCL_VERSION_CODE);
}

}  // namespace
}  // namespace roundel
