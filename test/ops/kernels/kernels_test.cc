#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstring>
#include <limits>

#include "ops/kernels/copy.h"
#include "ops/kernels/reduce.h"

namespace roundel {
namespace {

using testing::Each;
using testing::ElementsAre;

/// Runs on every instruction set that this processor has.
class Kernels : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Targets, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(Kernels, CopyExactlyTheRangeAtEveryAlignment) {
  constexpr std::size_t kTwoPages = 8192;
  std::vector<std::byte> before(2 * kTwoPages);
  for (std::size_t i = 0; i < before.size(); ++i) before[i] = static_cast<std::byte>(i % 251);
  for (const Cache cache : {Cache::use, Cache::bypass}) {
    for (const std::size_t size : {0UL, kernels::kMinLongCopy - 1, kernels::kMinLongCopy, 5001UL}) {
      for (std::size_t to = kTwoPages; to <= kTwoPages + 64; ++to) {
        std::vector<std::byte> expected = before;
        std::copy_n(before.data(), size, &expected[to]);
        std::vector<std::byte> memory = before;
        kernels::copy({memory.data(), size}, &memory[to], cache);
        ASSERT_EQ(memory, expected) << size << " bytes to " << to;
      }
    }
  }
}

template <typename T>
std::vector<T> reduce(DType dtype, Reduction reduction, const std::vector<std::vector<T>>& inputs) {
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const auto& input : inputs) sources.push_back(std::as_bytes(std::span(input)).data());
  std::vector<T> result(inputs.front().size());
  kernels::reduce(dtype, reduction, {sources, std::as_writable_bytes(std::span(result))});
  return result;
}

/// Reduces one value from each rank, repeated to fill several vectors and a tail.
template <typename T>
std::vector<T> reduce_each(DType dtype, Reduction reduction, std::initializer_list<T> values) {
  std::vector<std::vector<T>> inputs;
  for (const T value : values) inputs.emplace_back(131, value);
  return reduce(dtype, reduction, inputs);
}

/// A reference implementation of a 16-bit float format, written from its definition.
struct Half {
  DType dtype;
  int fraction_bits;

  [[nodiscard]] int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  /// Infinity maps to the power of two above the largest finite value, as IEEE rounding requires.
  [[nodiscard]] double magnitude(int bits) const {
    const int bias = (infinity() >> fraction_bits) / 2;
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  }

  [[nodiscard]] int nearest(double value) const {
    int low = 0;
    for (int step = 0x4000; step > 0; step /= 2) {
      if (low + step <= infinity() && magnitude(low + step) <= value) low += step;
    }
    if (low == infinity()) return low;
    const double middle = (magnitude(low) + magnitude(low + 1)) / 2;
    return value > middle || (value == middle && low % 2 == 1) ? low + 1 : low;
  }
};

TEST_P(Kernels, RoundEverySixteenBitFloatToNearestEven) {
  std::vector<std::uint16_t> all(1U << 16U);
  for (std::size_t bits = 0; bits < all.size(); ++bits)
    all[bits] = static_cast<std::uint16_t>(bits);
  for (const Half half : {Half{DType::float16, 10}, Half{DType::bfloat16, 7}}) {
    for (const double factor : {1.0, 1.5, 0.375, 3.0}) {
      const auto result = reduce<std::uint16_t>(half.dtype, {.postscale = factor}, {all});
      for (const std::uint16_t bits : all) {
        const int size = bits & 0x7FFF;
        if (size > half.infinity()) {
          ASSERT_GT(result[bits] & 0x7FFF, half.infinity()) << "NaN " << bits;
          continue;
        }
        const int rounded =
            size == half.infinity() ? size : half.nearest(half.magnitude(size) * factor);
        ASSERT_EQ(result[bits], (bits & 0x8000) | rounded) << bits << " times " << factor;
      }
    }
  }
}

TEST_P(Kernels, AccumulateSixteenBitFloatsInFloat32) {
  constexpr std::uint16_t kLargest = 0x7BFF;
  EXPECT_THAT(
      reduce_each(DType::float16, {.op = ReduceOp::average}, {kLargest, kLargest, kLargest}),
      Each(kLargest));
  // 256 + 1 + 1 gives 258, although bfloat16 cannot represent 257.
  EXPECT_THAT(reduce_each<std::uint16_t>(DType::bfloat16, {}, {0x4380, 0x3F80, 0x3F80}),
              Each(0x4381));
}

TEST_P(Kernels, ApplyEachOpBetweenTheTwoFactors) {
  const auto apply = [](ReduceOp op) {
    return reduce_each(DType::float32, {op, 2, 0.25}, {3.0F, -1.0F, 4.0F});
  };
  EXPECT_THAT(apply(ReduceOp::sum), Each(3));
  EXPECT_THAT(apply(ReduceOp::average), Each(1));
  EXPECT_THAT(apply(ReduceOp::min), Each(-0.5));
  EXPECT_THAT(apply(ReduceOp::max), Each(2));
  EXPECT_THAT(apply(ReduceOp::product), Each(-24));
}

TEST_P(Kernels, PropagateNanFromAnyRank) {
  const double nan = std::nan("");
  for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
    EXPECT_THAT(reduce_each(DType::float64, {op}, {nan, 1.0, 2.0}), Each(testing::IsNan()));
    EXPECT_THAT(reduce_each(DType::float64, {op}, {1.0, 2.0, nan}), Each(testing::IsNan()));
  }
}

TEST_P(Kernels, KeepIntegersExact) {
  constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();
  EXPECT_THAT(reduce_each<std::int64_t>(DType::int64, {}, {kMax - 3, 2}), Each(kMax - 1));
  EXPECT_THAT(reduce_each<std::int64_t>(DType::int64, {ReduceOp::average}, {kMax, kMax - 2}),
              Each(kMax - 1));
  EXPECT_THAT(reduce_each<std::uint64_t>(DType::uint64, {ReduceOp::max}, {1, ~0ULL}), Each(~0ULL));
  EXPECT_THAT(reduce_each<std::int8_t>(DType::int8, {}, {100, 100}), Each(-56));
  EXPECT_THAT(reduce_each<std::int8_t>(DType::int8, {ReduceOp::average}, {100, 100}), Each(100));
  EXPECT_THAT(reduce_each<std::int16_t>(DType::int16, {ReduceOp::product}, {-300, 300}),
              Each(-24'464));
}

TEST_P(Kernels, TruncateScaledIntegersTowardZero) {
  EXPECT_THAT(reduce_each(DType::int32, {ReduceOp::sum, 0.5, 1.5}, {-3, -5}), Each(-4));
  EXPECT_THAT(reduce_each(DType::int32, {ReduceOp::average, 1, 13}, {9, 9, 9}), Each(117));
  EXPECT_THAT(reduce_each(DType::int32, {ReduceOp::average}, {-3, -4}), Each(-3));
  EXPECT_THAT(reduce_each<std::uint8_t>(DType::uint8, {ReduceOp::sum, 1e300}, {1, 1}), Each(255));
}

TEST_P(Kernels, ReduceBoolsLogically) {
  const std::vector<std::vector<std::uint8_t>> inputs{{0, 0, 1, 1}, {0, 1, 0, 1}};
  EXPECT_THAT(reduce(DType::boolean, {ReduceOp::max}, inputs), ElementsAre(0, 1, 1, 1));
  EXPECT_THAT(reduce(DType::boolean, {ReduceOp::min}, inputs), ElementsAre(0, 0, 0, 1));
  EXPECT_THAT(reduce(DType::boolean, {ReduceOp::product}, inputs), ElementsAre(0, 0, 0, 1));
}

TEST_P(Kernels, AddAndMultiplyComplexNumbers) {
  using Complex = std::complex<float>;
  const std::initializer_list<Complex> values{{1, 2}, {3, -1}};
  EXPECT_THAT(reduce_each(DType::complex64, {ReduceOp::average}, values), Each(Complex(2, 0.5)));
  EXPECT_THAT(reduce_each(DType::complex64, {ReduceOp::product}, values), Each(Complex(5, 5)));
}

TEST_P(Kernels, WorkInPlaceOnUnalignedMemoryAndStayWithinIt) {
  for (std::size_t count = 1; count < 40; ++count) {
    const std::vector<float> ones(count, 1);
    const std::size_t size = count * sizeof(float);
    std::vector<std::byte> memory(size + 2, std::byte{0xAB});
    std::memcpy(&memory[1], ones.data(), size);
    const std::array<const std::byte*, 2> sources{std::as_bytes(std::span(ones)).data(),
                                                  &memory[1]};
    kernels::reduce(DType::float32, {}, {sources, {&memory[1], size}});

    std::vector<float> result(count);
    std::memcpy(result.data(), &memory[1], size);
    ASSERT_THAT(result, Each(2));
    ASSERT_TRUE(memory.front() == std::byte{0xAB} && memory.back() == std::byte{0xAB});
  }
}

TEST_P(Kernels, RefillASourceWithoutChangingTheResult) {
  // No byte is large enough to make a NaN, whose bits could differ.
  const auto pattern = [](std::size_t size, std::size_t seed) {
    std::vector<std::byte> bytes(size);
    for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<std::byte>((seed + 7 * i) % 61);
    return bytes;
  };
  using enum DType;
  for (const DType dtype : {float16, bfloat16, float32, float64, int32, complex64}) {
    for (const Reduction reduction :
         {Reduction{}, {ReduceOp::average, 3, 0.5}, {ReduceOp::product}}) {
      for (const std::size_t size : {8UL, 64UL, 1000UL}) {
        std::vector<std::byte> own = pattern(size + 1, 1);
        std::vector<std::byte> other = pattern(size + 1, 2);
        const std::array<const std::byte*, 2> sources{other.data(), own.data()};
        std::vector<std::byte> total = own;
        kernels::reduce(dtype, reduction, {sources, {total.data(), size}});
        std::vector<std::byte> next = pattern(size, 3);

        std::vector<std::byte> refilled = next;
        refilled.push_back(other.back());
        kernels::reduce_and_refill(dtype, reduction, {sources, {own.data(), size}},
                                   {.from = next.data(), .to = other.data()});
        ASSERT_TRUE(own == total && other == refilled) << concat(dtype, ", ", size, " bytes");
      }
    }
  }
}

}  // namespace
}  // namespace roundel
