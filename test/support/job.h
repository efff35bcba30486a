#pragma once

#include <gmock/gmock.h>
#include <roundel.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

// Fixtures and helpers for tests that run on every rank of a job.
namespace roundel {

using Shape = std::vector<std::int64_t>;

inline std::size_t elements(const Shape& shape) {
  return static_cast<std::size_t>(
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
}

/// A GPU on which the same tests can run instead of on the CPU.
class TestDevice {
 public:
  virtual ~TestDevice() = default;
  /// The memory must also be accessible from the host.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void deallocate(void* memory) = 0;

  /// Waits for the work on `stream`.
  virtual void synchronize() = 0;

  std::int32_t index = 0;
  void* stream = nullptr;
};

/// Null for the CPU. If it is set before the first test, all tensors and requests use that device.
inline TestDevice* test_device = nullptr;

template <typename T>
struct TestAllocator {
  using value_type = T;

  T* allocate(std::size_t count) {
    if (test_device == nullptr) return std::allocator<T>().allocate(count);
    return static_cast<T*>(test_device->allocate(count * sizeof(T)));
  }
  void deallocate(T* memory, std::size_t count) {
    if (test_device == nullptr) return std::allocator<T>().deallocate(memory, count);
    test_device->deallocate(memory);
  }
  bool operator==(const TestAllocator&) const = default;
};

/// A dense tensor that owns its memory.
template <typename T>
struct Tensor {
  Shape shape;
  std::vector<T, TestAllocator<T>> values;

  /// Element i is `value(i)`.
  template <typename Value>
  static Tensor of(const Shape& shape, Value value) {
    Tensor tensor{shape, decltype(values)(elements(shape))};
    for (std::size_t i = 0; i < tensor.values.size(); ++i) {
      tensor.values[i] = static_cast<T>(value(static_cast<int>(i)));
    }
    return tensor;
  }

  roundel_tensor view() {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, std::int64_t>);
    roundel_tensor tensor = ROUNDEL_TENSOR_INIT;
    tensor.data = values.data();
    tensor.dtype = std::is_same_v<T, float> ? ROUNDEL_FLOAT32 : ROUNDEL_INT64;
    tensor.ndim = static_cast<std::int32_t>(shape.size());
    tensor.shape = shape.data();
    return tensor;
  }

  /// For `roundel_request::allocate`, with a tensor as the context.
  static void* allocate(void* context, std::size_t /*index*/, const roundel_tensor* output) {
    auto& tensor = *static_cast<Tensor*>(context);
    tensor = of({output->shape, output->shape + output->ndim}, [](int) { return -1; });
    return tensor.values.data();
  }

  bool operator==(const Tensor&) const = default;
};

/// A request for one tensor, whose reductions are sums.
inline roundel_request request_for(roundel_collective collective, const roundel_tensor& input,
                                   const char* name = nullptr) {
  roundel_request request = ROUNDEL_REQUEST_INIT;
  request.collective = collective;
  request.name = name;
  request.op = ROUNDEL_SUM;
  request.count = 1;
  request.inputs = &input;
  if (test_device != nullptr) {
    request.device = ROUNDEL_CUDA;
    request.device_index = test_device->index;
    request.stream = test_device->stream;
  }
  return request;
}

inline roundel_status run(const roundel_request& request) {
  return roundel_run(&request, ROUNDEL_NO_TIMEOUT);
}

inline roundel_status barrier() {
  roundel_request request = ROUNDEL_REQUEST_INIT;
  request.collective = ROUNDEL_BARRIER;
  return run(request);
}

/// Makes the results of what has been launched on `test_device` visible to the host.
inline void synchronize() {
  if (test_device != nullptr) test_device->synchronize();
}

/// Sums `value` over all ranks.
inline roundel_status sum(std::int64_t& value, const char* name = nullptr,
                          double timeout = ROUNDEL_NO_TIMEOUT) {
  Tensor<std::int64_t> tensor{{}, {value}};
  const roundel_tensor view = tensor.view();
  const roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, name);
  const roundel_status status = roundel_run(&request, timeout);
  value = tensor.values.front();
  return status;
}

inline std::string last_message() {
  return roundel_last_error()->message;
}

inline std::vector<std::int32_t> last_ranks() {
  const roundel_error& error = *roundel_last_error();
  return {error.ranks, error.ranks + error.rank_count};
}

#define ASSERT_OK(call) ASSERT_EQ((call), ROUNDEL_OK) << ::roundel::last_message()

/// Gives each test its own init, with outboxes so small that modest tensors take many rounds.
class JobTest : public testing::Test {
 protected:
  void SetUp() override {
    ::setenv("ROUNDEL_STAGING_BYTES", staging_bytes, 1);  // NOLINT(concurrency-mt-unsafe)
    ASSERT_OK(roundel_init(nullptr));
    rank = roundel_rank();
    size = roundel_size();
  }

  void TearDown() override {
    if (!HasFailure()) {
      ASSERT_OK(barrier());
    }
    ASSERT_OK(roundel_shutdown());
  }

  /// 0 + 1 + ... over the ranks.
  [[nodiscard]] int rank_sum() const { return size * (size - 1) / 2; }

  const char* staging_bytes = "8192";
  int rank = 0;
  int size = 0;
};

}  // namespace roundel
