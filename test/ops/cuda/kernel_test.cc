// Compares every dtype, op and layout on the GPU with the same operation on the CPU.

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "test/ops/cuda/gpu.h"

namespace roundel {
namespace {

using Bytes = std::vector<std::byte, TestAllocator<std::byte>>;

void store_number(roundel_dtype dtype, int value, std::byte* into) {
  const auto put = [&](auto... parts) {
    ((std::memcpy(into, &parts, sizeof(parts)), into += sizeof(parts)), ...);
  };
  const auto real = static_cast<float>(value);
  switch (dtype) {
    case ROUNDEL_BOOL: return put(value > 0);
    case ROUNDEL_FLOAT16: return put(__half(real));
    case ROUNDEL_BFLOAT16: return put(__nv_bfloat16(real));
    case ROUNDEL_FLOAT32: return put(real);
    case ROUNDEL_FLOAT64: return put(double{real});
    case ROUNDEL_COMPLEX64: return put(real, 2 * real);
    case ROUNDEL_COMPLEX128: return put(double{real}, 2.0 * real);
    default: break;
  }
  const std::int64_t wide = value;
  std::memcpy(into, &wide, roundel_dtype_size(dtype));
}

/// A tensor's position, in elements, within one block of memory. No two layouts overlap.
struct Layout {
  std::int64_t first;
  Shape shape;
  Shape strides;
};

const std::array<Layout, 7> kLayouts{{
    {0, {4099}, {1}},        // Aligned, with a tail, and in the wide dtypes several tiles.
    {4101, {333}, {1}},      // Not aligned.
    {4500, {1}, {1}},        // Less than a vector.
    {4512, {0, 3}, {3, 1}},  // Empty.
    {4608, {2, 3, 4, 5}, {60, 1, 15, 3}},  // Channels last.
    {4800, {7, 6}, {10, 1}},               // Rows with gaps.
    {5100, {50}, {-2}},                    // Backwards.
}};
constexpr std::size_t kBlockElements = 5120;

class GpuKernel : public GpuTest {
 protected:
  /// Runs the request on all layouts as one group, in place, and returns the whole block.
  [[nodiscard]] Bytes run_on(roundel_device device, roundel_request request,
                             roundel_dtype dtype) const {
    const std::size_t width = roundel_dtype_size(dtype);
    Bytes block(kBlockElements * width);
    // Small enough for any order of sums and products to be exact, and divisible for a mean.
    const int unit = request.op == ROUNDEL_AVERAGE ? size : 1;
    for (std::size_t i = 0; i < kBlockElements; ++i) {
      constexpr std::array kValues{1, -2, 2, -1, 1, 2, -2};
      const std::size_t choice = (i + i / 7) * static_cast<std::size_t>(rank + 1) % kValues.size();
      store_number(dtype, unit * kValues.at(choice), &block[i * width]);
    }
    std::array layouts = kLayouts;
    std::vector<roundel_tensor> tensors;
    for (auto& [first, shape, strides] : layouts) {
      for (std::int64_t& stride : strides) stride *= static_cast<std::int64_t>(width);
      tensors.push_back({sizeof(roundel_tensor), &block[static_cast<std::size_t>(first) * width],
                         dtype, static_cast<std::int32_t>(shape.size()), shape.data(),
                         strides.data()});
    }
    request.device = device;
    request.inputs = tensors.data();
    request.count = tensors.size();
    // Both devices reject some combinations, such as a sum of bools.
    const roundel_status status = run(request);
    EXPECT_THAT(status, testing::AnyOf(ROUNDEL_OK, ROUNDEL_INVALID_ARGUMENT)) << last_message();
    return status == ROUNDEL_OK ? block : Bytes();
  }

  /// Returns whether the request was valid.
  [[nodiscard]] bool expect_matches_cpu(const roundel_request& request, roundel_dtype dtype) const {
    const Bytes expected = run_on(ROUNDEL_CPU, request, dtype);
    EXPECT_TRUE(run_on(ROUNDEL_CUDA, request, dtype) == expected)
        << "dtype " << dtype << ", op " << request.op << ", prescale " << request.prescale;
    return !expected.empty();
  }

  template <typename Real>
  void expect_nan_propagates(roundel_dtype dtype, roundel_op op) {
    using Limits = std::numeric_limits<Real>;
    const Real odd = rank == size - 1 ? Limits::quiet_NaN() : Limits::infinity();
    std::vector<Real, TestAllocator<Real>> values{odd, -odd, Limits::infinity(),
                                                  -Limits::infinity()};
    const std::int64_t count = 4;
    const roundel_tensor view{sizeof(roundel_tensor), values.data(), dtype, 1, &count, nullptr};
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view);
    request.op = op;
    ASSERT_OK(run(request));
    EXPECT_TRUE(std::isnan(values[0]) && std::isnan(values[1]));
    EXPECT_TRUE(values[2] == Limits::infinity() && values[3] == -Limits::infinity());
  }
};

TEST_F(GpuKernel, ReducesEveryDtypeAndLayoutAsTheCpuDoes) {
  int valid = 0;
  for (roundel_dtype dtype = 0; dtype <= ROUNDEL_COMPLEX128; ++dtype) {
    for (roundel_op op = 0; op <= ROUNDEL_PRODUCT; ++op) {
      roundel_request request = request_for(ROUNDEL_ALLREDUCE, {});
      request.op = op;
      valid += expect_matches_cpu(request, dtype) ? 1 : 0;
      request.prescale = 2;
      request.postscale = 0.25;
      valid += expect_matches_cpu(request, dtype) ? 1 : 0;
    }
  }
  // Bool, the integers, the real floats and the complex ones.
  EXPECT_EQ(valid, 3 + 2 * (8 * 5 + 4 * 6 + 2 * 3));
}

TEST_F(GpuKernel, CopiesEveryWidthAndLayoutAsTheCpuDoes) {
  for (const roundel_dtype dtype :
       {ROUNDEL_UINT8, ROUNDEL_INT16, ROUNDEL_FLOAT32, ROUNDEL_INT64, ROUNDEL_COMPLEX128}) {
    roundel_request request = request_for(ROUNDEL_BROADCAST, {});
    request.root = size - 1;
    EXPECT_TRUE(expect_matches_cpu(request, dtype));
  }
}

TEST_F(GpuKernel, PropagatesNanInMinAndMax) {
  for (const roundel_op op : {ROUNDEL_MIN, ROUNDEL_MAX}) {
    expect_nan_propagates<float>(ROUNDEL_FLOAT32, op);
    expect_nan_propagates<double>(ROUNDEL_FLOAT64, op);
  }
}

TEST_F(GpuKernel, AveragesFloat16WhoseSumWouldOverflow) {
  std::vector<__half, TestAllocator<__half>> value{__half(61'440.0F)};
  const roundel_tensor view{sizeof(roundel_tensor), value.data(), ROUNDEL_FLOAT16};
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, view);
  request.op = ROUNDEL_AVERAGE;
  ASSERT_OK(run(request));
  EXPECT_NEAR(static_cast<float>(value.front()), 61'440, 200);
}

TEST_F(GpuKernel, SendsStridedRowsAndGroupsOfOddSizes) {
  // A transposed matrix, whose row m goes to member m.
  constexpr std::int64_t kColumns = 3001;
  const auto value = [&](int from, int to, int column) { return (column * size + to) * 10 + from; };
  Floats matrix = Floats::of({size, kColumns}, [&](int i) { return i * 10 + rank; });
  const Shape strides{4, 4L * size};
  roundel_tensor view = matrix.view();
  view.strides = strides.data();
  std::array<Floats, 2> outputs;
  roundel_request request = request_for(ROUNDEL_ALLTOALL, view);
  request.context = outputs.data();
  request.allocate = [](void* context, std::size_t index, const roundel_tensor* like) {
    return Floats::allocate(static_cast<Floats*>(context) + index, index, like);
  };
  ASSERT_OK(run(request));
  EXPECT_TRUE(outputs[0] == Floats::of({size, kColumns}, [&](int i) {
                return value(i / int{kColumns}, rank, i % int{kColumns});
              }));

  // The group's first tensor has equal rows on all members, and then uneven rows (none on rank 0).
  for (const int rows : {3, rank * 3}) {
    Floats odd = Floats::of({rows}, [&](int) { return rank; });
    const std::array group{odd.view(), view};
    request.collective = ROUNDEL_ALLGATHER;
    request.inputs = group.data();
    request.count = group.size();
    ASSERT_OK(run(request));
    EXPECT_TRUE(std::ranges::is_sorted(outputs[0].values));
    EXPECT_EQ(std::ranges::count(outputs[0].values, static_cast<float>(rank)), rows);
    EXPECT_TRUE(outputs[1] == Floats::of({std::int64_t{size} * size, kColumns}, [&](int i) {
                  const int row = i / int{kColumns};
                  return value(row / size, row % size, i % int{kColumns});
                }));
    ASSERT_OK(barrier());
  }
}

TEST_F(GpuKernel, ReduceScattersThroughTheHostFallback) {
  auto input = Tensor<std::int64_t>::of({2L * size + 1}, [&](int i) { return (1L << 62) + i; });
  auto output = Tensor<std::int64_t>::of({rank == 0 ? 3 : 2}, [](int) { return 0; });
  const roundel_tensor from = input.view();
  const roundel_tensor to = output.view();
  roundel_request request = request_for(ROUNDEL_REDUCESCATTER, from);
  request.op = ROUNDEL_AVERAGE;
  request.outputs = &to;
  ASSERT_OK(run(request));
  EXPECT_EQ(output.values.back(), (1L << 62) + 2L * rank + 2);
}

}  // namespace
}  // namespace roundel
