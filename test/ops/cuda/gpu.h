#pragma once

#include <bit>
#include <boost/core/noncopyable.hpp>
#include <future>

#include "ops/cuda/tables.h"
#include "test/ops/cuda/mocks/controls.h"
#include "test/support/job.h"

// Fixtures for tests of CUDA tensors, which run both on the mocks and on a real GPU.
namespace roundel {

#define TEST_CUDA_FUNCTIONS(X)   \
  ROUNDEL_CUDA_FUNCTIONS(X)      \
  X(cuDeviceGetCount)            \
  X(cuGraphDestroy)              \
  X(cuGraphExecDestroy)          \
  X(cuGraphInstantiateWithFlags) \
  X(cuGraphLaunch)               \
  X(cuLaunchHostFunc)            \
  X(cuMemAllocManaged)           \
  X(cuMemcpyDtoDAsync)           \
  X(cuStreamBeginCapture)        \
  X(cuStreamEndCapture)

ROUNDEL_TABLE(TestTable, TEST_CUDA_FUNCTIONS);

/// This rank's GPU. It allocates managed memory, which tests can read and write from the host.
class TestGpu final : public TestDevice {
 public:
  /// Sets `test_device`, and makes the GPU's context current on the calling thread.
  static void install();
  static TestGpu& get() { return dynamic_cast<TestGpu&>(*test_device); }

  void* allocate(std::size_t bytes) override;
  void deallocate(void* memory) override;
  void synchronize() override;
  /// For callbacks, which run on threads that have no context.
  void with_context(const std::function<void()>& calls) const;
  [[nodiscard]] CUstream new_stream() const;

  TestTable cuda;
  /// Null on a real GPU.
  mock::Controls* mocks = nullptr;

 private:
  CUcontext context_ = nullptr;
};

/// Blocks a stream, as a long kernel would, until the gate is opened or destroyed.
class Gate {
 public:
  explicit Gate(CUstream stream) {
    const auto wait = [](void* opened) {
      std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
    };
    TestGpu::get().cuda.cuLaunchHostFunc(stream, wait, new std::future(opening_.get_future()));
  }

  void open() { opening_ = {}; }

 private:
  std::promise<void> opening_;
};

/// Captures what `enqueue` puts on `stream`, in the strict mode that PyTorch uses.
class Graph : boost::noncopyable {
 public:
  Graph(CUstream stream, const std::function<void()>& enqueue) : stream_(stream) {
    CUgraph graph = nullptr;
    EXPECT_EQ(cuda_.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
    enqueue();
    EXPECT_EQ(cuda_.cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
    EXPECT_EQ(cuda_.cuGraphInstantiateWithFlags(&instance_, graph, 0), CUDA_SUCCESS);
    cuda_.cuGraphDestroy(graph);
  }
  ~Graph() { cuda_.cuGraphExecDestroy(instance_); }

  void replay() const { replay(stream_); }
  void replay(CUstream on) const { EXPECT_EQ(cuda_.cuGraphLaunch(instance_, on), CUDA_SUCCESS); }

 private:
  const TestTable& cuda_ = TestGpu::get().cuda;
  CUstream stream_;
  CUgraphExec instance_ = nullptr;
};

class GpuTest : public JobTest {
 protected:
  using Floats = Tensor<float>;

  /// The staging buffer holds a few of the kernel's tiles.
  GpuTest() { staging_bytes = "65536"; }

  void SetUp() override {
    if (test_device == nullptr) GTEST_SKIP() << "it needs TEST_DEVICE=cuda";
    gpu = &TestGpu::get();
    stream = static_cast<CUstream>(gpu->stream);
    JobTest::SetUp();
  }

  void TearDown() override {
    if (size != 0) JobTest::TearDown();
  }

  static void restart() {
    ASSERT_OK(roundel_shutdown());
    ASSERT_OK(roundel_init(nullptr));
  }

  static void copy(Floats& to, const Floats& from, CUstream on) {
    ASSERT_EQ(TestGpu::get().cuda.cuMemcpyDtoDAsync(std::bit_cast<CUdeviceptr>(to.values.data()),
                                                    std::bit_cast<CUdeviceptr>(from.values.data()),
                                                    to.values.size() * sizeof(float), on),
              CUDA_SUCCESS);
  }

  [[nodiscard]] Floats filled_with_rank() const {
    return Floats::of({1000}, [&](int) { return rank; });
  }

  void expect_sum(const Floats& tensor) const {
    EXPECT_TRUE(tensor == Floats::of({1000}, [&](int) { return rank_sum(); }));
  }

  void expect_working() const {
    Floats tensor = filled_with_rank();
    ASSERT_OK(run(request_for(ROUNDEL_ALLREDUCE, tensor.view())));
    expect_sum(tensor);
  }

  static roundel_handle submit_sum(Floats& tensor, const char* name = nullptr,
                                   std::int32_t set = ROUNDEL_GLOBAL_PROCESS_SET) {
    const roundel_tensor view = tensor.view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, name);
    request.process_set = set;
    roundel_handle handle = 0;
    EXPECT_EQ(roundel_submit(&request, &handle), ROUNDEL_OK) << last_message();
    return handle;
  }

  /// Synchronizes the ranks. Unlike a barrier, it does not wait for the GPU.
  static roundel_status sync_on_cpu() {
    float value = 0;
    roundel_tensor view = ROUNDEL_TENSOR_INIT;
    view.data = &value;
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, "on the CPU");
    request.device = ROUNDEL_CPU;
    return run(request);
  }

  TestGpu* gpu = nullptr;
  /// The stream that requests use.
  CUstream stream = nullptr;
};

}  // namespace roundel
