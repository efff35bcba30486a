#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <array>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ops/cuda/moves.h"

#ifdef __CUDACC__
#define ROUNDEL_DEVICE __device__ __forceinline__
#define ROUNDEL_UNROLL _Pragma("unroll")
#else
#define ROUNDEL_DEVICE inline
#define ROUNDEL_UNROLL
#endif

// What one thread of the kernel does. Threads share nothing, so the tests can run this very code on
// the host, one thread after another.
namespace roundel::cuda::kernel {

struct Keep {
  template <typename T>
  ROUNDEL_DEVICE T operator()(T value) const {
    return value;
  }
};

template <typename Real>
struct Scale {
  ROUNDEL_DEVICE explicit Scale(const Change& change)
      : factor(static_cast<Real>(change.factor)), divisor(static_cast<Real>(change.divisor)) {}

  template <typename T>
  ROUNDEL_DEVICE T operator()(T value) const {
    const Real product = static_cast<Real>(value) * factor;
    return static_cast<T>(divisor == 1 ? product : product / divisor);
  }

  Real factor;
  Real divisor;
};

/// Flipping the magnitude of negative floats makes their bits sort as they do, and undoes itself.
struct Sort {
  template <typename Bits>
  ROUNDEL_DEVICE Bits operator()(Bits bits) const {
    constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
    constexpr int kFractionBits = sizeof(Bits) == 4 ? 23 : 52;
    constexpr Bits kInfinity = kMagnitude >> kFractionBits << kFractionBits;
    // Either extreme turns back into a NaN.
    if (packs && (bits & kMagnitude) > kInfinity) return nan_is_greatest ? kMagnitude : ~kMagnitude;
    return bits < 0 ? bits ^ kMagnitude : bits;
  }

  bool packs;
  bool nan_is_greatest;
};

template <typename T, typename Function>
ROUNDEL_DEVICE uint4 apply_to_lanes(uint4 vector, Function function) {
  if constexpr (!std::is_same_v<Function, Keep>) {
    std::array<T, kVectorBytes / sizeof(T)> lanes{};
    memcpy(static_cast<void*>(&lanes), &vector, kVectorBytes);
    ROUNDEL_UNROLL
    for (T& lane : lanes) lane = function(lane);
    memcpy(&vector, static_cast<const void*>(&lanes), kVectorBytes);
  }
  return vector;
}

/// Neighbouring threads take neighbouring vectors. All loads come before the first store, so that
/// they are in flight together.
template <typename T, typename Function>
ROUNDEL_DEVICE void move_vectors(const uint4* from, uint4* to, std::uint32_t count,
                                 std::uint32_t thread, Function function) {
  std::array<uint4, kVectorsPerThread> held{};
  ROUNDEL_UNROLL
  for (std::uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const std::uint32_t index = i * kTileThreads + thread;
    if (index < count) held[i] = from[index];
  }
  ROUNDEL_UNROLL
  for (std::uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const std::uint32_t index = i * kTileThreads + thread;
    if (index < count) to[index] = apply_to_lanes<T>(held[i], function);
  }
}

/// Where in its tensor byte `at` of a stretch is.
template <typename T>
ROUNDEL_DEVICE T* locate(const Moves& moves, const Stretch& stretch, std::uint32_t at) {
  if (stretch.axes == 0) return reinterpret_cast<T*>(stretch.tensor + at);
  std::uint64_t rest = (stretch.skip + at) / sizeof(T);
  std::int64_t displacement = 0;
  for (std::uint32_t i = 0; i < stretch.axes; ++i) {
    const Axis& axis = moves.axes[stretch.first_axis + i];
    displacement += static_cast<std::int64_t>(rest % axis.extent) * axis.stride;
    rest /= axis.extent;
  }
  return reinterpret_cast<T*>(stretch.tensor + displacement);
}

template <typename T, typename Function>
ROUNDEL_DEVICE void move_tile(const Moves& moves, const Stretch& stretch, std::uint32_t tile,
                              std::uint32_t thread, Function function) {
  std::uint32_t begin = (tile - stretch.first_tile) * kTileBytes;
  const std::uint32_t end = stretch.size - begin < kTileBytes ? stretch.size : begin + kTileBytes;
  std::byte* const flat = moves.flat + stretch.offset;
  const std::uintptr_t addresses =
      reinterpret_cast<std::uintptr_t>(flat) | reinterpret_cast<std::uintptr_t>(stretch.tensor);
  if (stretch.axes == 0 && addresses % kVectorBytes == 0) {
    auto* const in_flat = reinterpret_cast<uint4*>(flat + begin);
    auto* const in_tensor = reinterpret_cast<uint4*>(stretch.tensor + begin);
    const std::uint32_t count = (end - begin) / std::uint32_t{kVectorBytes};
    move_vectors<T>(moves.packs ? in_tensor : in_flat, moves.packs ? in_flat : in_tensor, count,
                    thread, function);
    begin += count * std::uint32_t{kVectorBytes};
  }
  // The tail, or all of a tensor that is strided or not aligned.
  constexpr std::uint32_t kWidth = sizeof(T);
  for (std::uint32_t at = begin + thread * kWidth; at < end; at += kTileThreads * kWidth) {
    T* const in_flat = reinterpret_cast<T*>(flat + at);
    T* const in_tensor = locate<T>(moves, stretch, at);
    *(moves.packs ? in_flat : in_tensor) = function(*(moves.packs ? in_tensor : in_flat));
  }
}

ROUNDEL_DEVICE const Stretch& stretch_of(const Moves& moves, std::uint32_t tile) {
  std::uint32_t first = 0;
  for (std::uint32_t end = moves.stretch_count; end - first > 1;) {
    const std::uint32_t middle = (first + end) / 2;
    (moves.stretches[middle].first_tile <= tile ? first : end) = middle;
  }
  return moves.stretches[first];
}

/// All threads of a block take the same branches here.
ROUNDEL_DEVICE void run_thread(const Moves& moves, std::uint32_t tile, std::uint32_t thread) {
  const Stretch& stretch = stretch_of(moves, tile);
  const Change& change = moves.change;
  const Sort sort{moves.packs, change.nan_is_greatest};
  switch (change.kind) {
    case Change::Kind::scale_float16:
      return move_tile<__half>(moves, stretch, tile, thread, Scale<float>(change));
    case Change::Kind::scale_bfloat16:
      return move_tile<__nv_bfloat16>(moves, stretch, tile, thread, Scale<float>(change));
    case Change::Kind::scale_float32:
      return move_tile<float>(moves, stretch, tile, thread, Scale<float>(change));
    case Change::Kind::scale_float64:
      return move_tile<double>(moves, stretch, tile, thread, Scale<double>(change));
    case Change::Kind::sort_float32:
      return move_tile<std::int32_t>(moves, stretch, tile, thread, sort);
    case Change::Kind::sort_float64:
      return move_tile<std::int64_t>(moves, stretch, tile, thread, sort);
    case Change::Kind::none: break;
  }
  switch (stretch.width) {
    case 1: return move_tile<std::uint8_t>(moves, stretch, tile, thread, Keep());
    case 2: return move_tile<std::uint16_t>(moves, stretch, tile, thread, Keep());
    case 4: return move_tile<std::uint32_t>(moves, stretch, tile, thread, Keep());
    default: return move_tile<std::uint64_t>(moves, stretch, tile, thread, Keep());
  }
}

}  // namespace roundel::cuda::kernel
