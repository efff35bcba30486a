#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <array>
#include <atomic>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ops/cuda/device_log.h"
#include "ops/cuda/pack_args.h"

#ifdef __CUDACC__
#define ROUNDEL_DEVICE __device__ __forceinline__
#define ROUNDEL_UNROLL _Pragma("unroll")
#else
#define ROUNDEL_DEVICE inline
#define ROUNDEL_UNROLL
#endif

// The kernels, each written as the work of one thread. Threads share nothing, so the
// tests can run the same code on the host, one thread after another.
namespace roundel::cuda::kernel {

struct Identity {
  template <typename T>
  ROUNDEL_DEVICE T operator()(T value) const {
    return value;
  }
};

template <typename Real>
struct Scale {
  ROUNDEL_DEVICE explicit Scale(const Transform& transform)
      : factor(static_cast<Real>(transform.factor)),
        divisor(static_cast<Real>(transform.divisor)) {}

  template <typename T>
  ROUNDEL_DEVICE T operator()(T value) const {
    const Real product = static_cast<Real>(value) * factor;
    return static_cast<T>(divisor == 1 ? product : product / divisor);
  }

  Real factor;
  Real divisor;
};

/// Maps float bits to integers with the same order, and back, by flipping negative magnitudes.
struct OrderedBits {
  template <typename Bits>
  ROUNDEL_DEVICE Bits operator()(Bits bits) const {
    constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
    constexpr int kFractionBits = sizeof(Bits) == 4 ? 23 : 52;
    constexpr Bits kInfinity = kMagnitude >> kFractionBits << kFractionBits;
    // Map NaN to the integer that wins the reduction. Both extremes unpack to a NaN.
    if (is_pack && (bits & kMagnitude) > kInfinity)
      return nan_is_greatest ? kMagnitude : ~kMagnitude;
    return bits < 0 ? bits ^ kMagnitude : bits;
  }

  bool is_pack;
  bool nan_is_greatest;
};

template <typename T, typename Function>
ROUNDEL_DEVICE uint4 apply_to_lanes(uint4 vector, Function function) {
  if constexpr (!std::is_same_v<Function, Identity>) {
    std::array<T, kVectorBytes / sizeof(T)> lanes{};
    memcpy(static_cast<void*>(&lanes), &vector, kVectorBytes);
    ROUNDEL_UNROLL
    for (T& lane : lanes) lane = function(lane);
    memcpy(&vector, static_cast<const void*>(&lanes), kVectorBytes);
  }
  return vector;
}

/// Adjacent threads copy adjacent vectors, which coalesces the accesses. All loads are issued
/// before the first store, so that their latencies overlap.
template <typename T, typename Function>
ROUNDEL_DEVICE void copy_vectors(const uint4* from, uint4* to, std::uint32_t count,
                                 std::uint32_t thread, Function function) {
  std::array<uint4, kVectorsPerThread> loaded{};
  ROUNDEL_UNROLL
  for (std::uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const std::uint32_t index = i * kTileThreads + thread;
    if (index < count) loaded[i] = from[index];
  }
  ROUNDEL_UNROLL
  for (std::uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const std::uint32_t index = i * kTileThreads + thread;
    if (index < count) to[index] = apply_to_lanes<T>(loaded[i], function);
  }
}

/// Returns the address in the tensor of byte `at` of a region.
template <typename T>
ROUNDEL_DEVICE T* locate(const PackArgs& args, const CopyRegion& region, std::uint32_t at) {
  if (region.axes == 0) return reinterpret_cast<T*>(region.tensor + at);
  std::uint64_t rest = (region.skip + at) / sizeof(T);
  std::int64_t displacement = 0;
  for (std::uint32_t i = 0; i < region.axes; ++i) {
    const Axis& axis = args.axes[region.first_axis + i];
    displacement += static_cast<std::int64_t>(rest % axis.extent) * axis.stride;
    rest /= axis.extent;
  }
  return reinterpret_cast<T*>(region.tensor + displacement);
}

template <typename T, typename Function>
ROUNDEL_DEVICE void copy_tile(const PackArgs& args, const CopyRegion& region, std::uint32_t tile,
                              std::uint32_t thread, Function function) {
  std::uint32_t begin = (tile - region.first_tile) * kTileBytes;
  const std::uint32_t end = region.size - begin < kTileBytes ? region.size : begin + kTileBytes;
  std::byte* const flat = args.flat + region.offset;
  const std::uintptr_t addresses =
      reinterpret_cast<std::uintptr_t>(flat) | reinterpret_cast<std::uintptr_t>(region.tensor);
  if (region.axes == 0 && addresses % kVectorBytes == 0) {
    auto* const in_flat = reinterpret_cast<uint4*>(flat + begin);
    auto* const in_tensor = reinterpret_cast<uint4*>(region.tensor + begin);
    const std::uint32_t count = (end - begin) / std::uint32_t{kVectorBytes};
    copy_vectors<T>(args.is_pack ? in_tensor : in_flat, args.is_pack ? in_flat : in_tensor, count,
                    thread, function);
    begin += count * std::uint32_t{kVectorBytes};
  }
  // Copy by element: the tail, or the whole tile if the tensor is strided or unaligned.
  constexpr std::uint32_t kWidth = sizeof(T);
  for (std::uint32_t at = begin + thread * kWidth; at < end; at += kTileThreads * kWidth) {
    T* const in_flat = reinterpret_cast<T*>(flat + at);
    T* const in_tensor = locate<T>(args, region, at);
    *(args.is_pack ? in_flat : in_tensor) = function(*(args.is_pack ? in_tensor : in_flat));
  }
}

/// One element's term of a checksum. For a given position, different values give different terms.
ROUNDEL_DEVICE std::uint64_t checksum_term(std::uint64_t value, std::uint64_t position) {
  constexpr std::uint64_t kOdd = 0x9E37'79B9'7F4A'7C15;
  const std::uint64_t mixed = (value + (position + 1) * kOdd) * kOdd;
  return (mixed ^ mixed >> 32U) * kOdd;
}

ROUNDEL_DEVICE void add_atomically(std::byte* word, std::uint64_t value) {
#ifdef __CUDACC__
  atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
#else
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(word)) += value;
#endif
}

template <typename T>
ROUNDEL_DEVICE void add_up_tile(const PackArgs& args, const CopyRegion& region, std::uint32_t tile,
                                std::uint32_t thread) {
  constexpr std::uint32_t kWidth = sizeof(T);
  const std::uint32_t begin = (tile - region.first_tile) * kTileBytes;
  const std::uint32_t end = region.size - begin < kTileBytes ? region.size : begin + kTileBytes;
  const bool is_checksum = args.transform.kind == Transform::Kind::checksum;
  const std::uint64_t infinity = args.transform.infinity;
  std::uint64_t sum = 0;
  for (std::uint32_t at = begin + thread * kWidth; at < end; at += kTileThreads * kWidth) {
    const std::uint64_t value = *locate<T>(args, region, at);
    sum += is_checksum ? checksum_term(value, region.skip + at)
                       : static_cast<std::uint64_t>((value & infinity) == infinity);
  }
  if (sum != 0) add_atomically(args.flat + region.offset, sum);
}

/// Copies a tile unchanged, or adds it up.
template <typename Bits>
ROUNDEL_DEVICE void visit_bits(const PackArgs& args, const CopyRegion& region, std::uint32_t tile,
                               std::uint32_t thread) {
  if (args.transform.kind != Transform::Kind::none) {
    return add_up_tile<Bits>(args, region, tile, thread);
  }
  copy_tile<Bits>(args, region, tile, thread, Identity());
}

ROUNDEL_DEVICE const CopyRegion& region_of(const PackArgs& args, std::uint32_t tile) {
  std::uint32_t first = 0;
  for (std::uint32_t end = args.region_count; end - first > 1;) {
    const std::uint32_t middle = (first + end) / 2;
    (args.regions[middle].first_tile <= tile ? first : end) = middle;
  }
  return args.regions[first];
}

/// All threads of a block take the same branches here.
ROUNDEL_DEVICE void run_thread(const PackArgs& args, std::uint32_t tile, std::uint32_t thread) {
  const CopyRegion& region = region_of(args, tile);
  const Transform& transform = args.transform;
  const OrderedBits ordered{args.is_pack, transform.nan_is_greatest};
  switch (transform.kind) {
    case Transform::Kind::scale_float16:
      return copy_tile<__half>(args, region, tile, thread, Scale<float>(transform));
    case Transform::Kind::scale_bfloat16:
      return copy_tile<__nv_bfloat16>(args, region, tile, thread, Scale<float>(transform));
    case Transform::Kind::scale_float32:
      return copy_tile<float>(args, region, tile, thread, Scale<float>(transform));
    case Transform::Kind::scale_float64:
      return copy_tile<double>(args, region, tile, thread, Scale<double>(transform));
    case Transform::Kind::ordered_float32:
      return copy_tile<std::int32_t>(args, region, tile, thread, ordered);
    case Transform::Kind::ordered_float64:
      return copy_tile<std::int64_t>(args, region, tile, thread, ordered);
    case Transform::Kind::count_not_finite:
    case Transform::Kind::checksum:
    case Transform::Kind::none: break;
  }
  switch (region.width) {
    case 1: return visit_bits<std::uint8_t>(args, region, tile, thread);
    case 2: return visit_bits<std::uint16_t>(args, region, tile, thread);
    case 4: return visit_bits<std::uint32_t>(args, region, tile, thread);
    default: return visit_bits<std::uint64_t>(args, region, tile, thread);
  }
}

/// Stores a word that the host may be reading, and makes earlier stores visible first.
ROUNDEL_DEVICE void publish(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDACC__
  __threadfence_system();
  static_cast<volatile std::uint64_t&>(word) = value;
#else
  std::atomic_ref(word).store(value);
#endif
}

/// The log kernel, which has one thread.
ROUNDEL_DEVICE void write_log(const LogArgs& args) {
  DeviceLog& log = *args.log;
  if (!args.is_start) return publish(log.finished, log.finished + 1);
  const std::uint64_t launch = log.started;
  if (launch != log.finished) publish(log.has_overlap, 1);
  const LogEntry previous{log.entries[(launch - 1) % DeviceLog::kEntries]};
  publish(log.entries[launch % DeviceLog::kEntries],
          static_cast<std::uint64_t>(next_entry(previous, args.plan)));
  publish(log.started, launch + 1);
}

}  // namespace roundel::cuda::kernel
