#include "ops/kernels/scan.h"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <numeric>
#include <vector>

namespace roundel {
namespace {

struct Format {
  DType dtype;
  std::size_t width;
  std::uint64_t infinity;
};

constexpr std::array kFormats{Format{DType::float16, 2, 0x7C00}, Format{DType::bfloat16, 2, 0x7F80},
                              Format{DType::float32, 4, 0x7F80'0000},
                              Format{DType::float64, 8, 0x7FF0'0000'0000'0000}};

TEST(ScanKernel, FindsOneValueThatIsNotFiniteAtAnyPosition) {
  constexpr std::size_t kCount = 37;
  for (const auto& [dtype, width, infinity] : kFormats) {
    const std::uint64_t sign = std::uint64_t{1} << (8 * width - 1);
    const std::uint64_t lowest = sign | (infinity - 1);
    const TensorType type{dtype, {kCount}};
    std::vector<std::byte> memory(type.bytes());
    const TensorView view(memory.data(), type);
    const auto put = [&, bytes = width](std::size_t index, std::uint64_t bits) {
      std::memcpy(&memory[index * bytes], &bits, bytes);
    };
    for (std::size_t index = 0; index < kCount; ++index) put(index, lowest);
    EXPECT_TRUE(kernels::is_finite(view, type));
    EXPECT_FALSE(kernels::is_finite(view, type, /*headroom=*/1));
    for (std::size_t index = 0; index < kCount; ++index) {
      for (const std::uint64_t bits :
           {infinity, sign | infinity, infinity + 1, ~std::uint64_t{0}}) {
        put(index, bits);
        EXPECT_FALSE(kernels::is_finite(view, type)) << to_text(dtype) << " at " << index;
      }
      put(index, lowest);
    }
  }
}

TEST(ScanKernel, ReadsOnlyTheElementsOfAStridedTensor) {
  std::array<float, 6> memory{1, 2, std::numeric_limits<float>::infinity(), 4, 5, 6};
  const TensorType type{DType::float32, {2, 2}};
  EXPECT_TRUE(kernels::is_finite({memory.data(), type, std::array<std::int64_t, 2>{12, 4}}, type));
  EXPECT_FALSE(kernels::is_finite({memory.data(), type, std::array<std::int64_t, 2>{4, 8}}, type));
}

TEST(ScanKernel, GivesTheSameChecksumInAnyLayout) {
  constexpr std::size_t kSide = 200;
  const TensorType type{DType::float32, {kSide, kSide}};
  std::vector<float> rows(kSide * kSide);
  std::iota(rows.begin(), rows.end(), 0.0F);
  std::vector<float> columns(rows.size());
  const TensorView transposed(columns.data(), type, std::array<std::int64_t, 2>{4, 4 * kSide});
  transposed.write(0, std::as_bytes(std::span(rows)));

  const std::uint64_t expected = kernels::checksum({rows.data(), type}, 8, type.bytes());
  EXPECT_EQ(kernels::checksum(transposed, 8, type.bytes()), expected);
  EXPECT_NE(kernels::checksum({columns.data(), type}, 8, type.bytes()), expected);
}

}  // namespace
}  // namespace roundel
