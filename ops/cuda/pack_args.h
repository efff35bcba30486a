#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// The argument of the kernel that packs and unpacks. It travels with the launch, by value, so there
// is no table on the device to allocate, fill or keep alive.
namespace roundel::cuda {

/// The widest load or store of a thread.
inline constexpr std::size_t kVectorBytes = 16;
inline constexpr std::uint32_t kTileThreads = 256;
inline constexpr std::uint32_t kVectorsPerThread = 4;
/// What one block of threads moves.
inline constexpr std::uint32_t kTileBytes = kVectorBytes * kVectorsPerThread * kTileThreads;

inline constexpr const char* kKernelName = "roundel_move";

/// What happens to each element on its way.
struct Change {
  enum class Kind : std::uint8_t {
    none,
    /// x × factor / divisor, computed in float32 or wider.
    scale_float16,
    scale_bfloat16,
    scale_float32,
    scale_float64,
    /// Between floats and the signed integers that sort as they do.
    sort_float32,
    sort_float64,
  };

  Kind kind = Kind::none;
  /// Where the integers that stand for NaN sort.
  bool nan_is_greatest = false;
  double factor = 1;
  double divisor = 1;
};

struct Axis {
  std::uint64_t extent;
  /// In bytes.
  std::int64_t stride;
};

/// A range of one tensor, and its place in the flat buffer.
struct Stretch {
  /// The range's first byte if there are no axes, and otherwise the tensor's first element.
  std::byte* tensor;
  /// With axes: the bytes of the tensor, in row-major order, that come before the range.
  std::uint64_t skip;
  std::uint32_t offset;
  std::uint32_t size;
  std::uint32_t first_tile;
  /// Innermost first. They count in units of `width`.
  std::uint16_t first_axis;
  std::uint8_t axes;
  /// 1, 2, 4 or 8 bytes. Every address and size above is a multiple of it.
  std::uint8_t width;
};

struct Moves {
  std::byte* flat = nullptr;
  /// From the tensors to `flat`, or else the other way.
  bool packs = false;
  Change change;
  std::uint32_t tiles = 0;
  std::uint32_t stretch_count = 0;
  std::uint32_t axis_count = 0;
  std::array<Stretch, 384> stretches{};
  std::array<Axis, 256> axes{};
};
static_assert(sizeof(Moves) <= 32'764, "the most that CUDA passes to a kernel");

}  // namespace roundel::cuda
