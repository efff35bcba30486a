#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// The argument of the pack and unpack kernel. It is passed by value with the launch, so no table
// has to be allocated, filled or kept alive on the device.
namespace roundel::cuda {

/// The widest load or store of a thread.
inline constexpr std::size_t kVectorBytes = 16;
inline constexpr std::uint32_t kTileThreads = 256;
inline constexpr std::uint32_t kVectorsPerThread = 4;
/// A tile is the data that one thread block copies.
inline constexpr std::uint32_t kTileBytes = kVectorBytes * kVectorsPerThread * kTileThreads;

inline constexpr const char* kKernelName = "roundel_move";

/// An element-wise function that the kernel applies while it copies, or adds up instead.
struct Transform {
  enum class Kind : std::uint8_t {
    none,
    /// x × factor / divisor, computed in float32 or wider.
    scale_float16,
    scale_bfloat16,
    scale_float32,
    scale_float64,
    /// Converts between floats and signed integers that have the same order.
    ordered_float32,
    ordered_float64,
    /// These two copy nothing. They add to the 64-bit word at the region's place in the flat
    /// buffer.
    count_not_finite,
    checksum,
  };

  Kind kind = Kind::none;
  /// Whether NaN maps to the greatest integer, for Max, or to the least, for Min.
  bool nan_is_greatest = false;
  double factor = 1;
  double divisor = 1;
  /// For the kinds that add up: the bytes of an element, and the bits of its infinity.
  std::uint8_t width = 0;
  std::uint64_t infinity = 0;

  bool operator==(const Transform&) const = default;
};

struct Axis {
  std::uint64_t extent;
  /// In bytes.
  std::int64_t stride;
};

/// A range of one tensor, and its position in the flat buffer.
struct CopyRegion {
  /// The range's first byte if there are no axes, and otherwise the tensor's first element.
  std::byte* tensor;
  /// With axes: the range's byte offset in the tensor's row-major order.
  std::uint64_t skip;
  std::uint32_t offset;
  std::uint32_t size;
  std::uint32_t first_tile;
  /// This region's entries in `PackArgs::axes`, innermost first. An element is `width` bytes.
  std::uint16_t first_axis;
  std::uint8_t axes;
  /// 1, 2, 4 or 8 bytes. Every address and size above is a multiple of it.
  std::uint8_t width;
};

struct PackArgs {
  std::byte* flat = nullptr;
  /// True to copy from the tensors to `flat`, and false to copy back.
  bool is_pack = false;
  Transform transform;
  std::uint32_t tiles = 0;
  std::uint32_t region_count = 0;
  std::uint32_t axis_count = 0;
  std::array<CopyRegion, 384> regions{};
  std::array<Axis, 256> axes{};
};
static_assert(sizeof(PackArgs) <= 32'764, "CUDA's limit for kernel arguments");

}  // namespace roundel::cuda
