#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace roundel {

/// How a copy writes. An ordinary store first fetches its cache line, from memory or from the core
/// that has last read it. That is half the time of a copy whose result no cache will keep.
enum class Cache : std::uint8_t { use, bypass };

/// For an operation that writes this much on one rank.
inline Cache cache_for(std::size_t bytes) {
  return bytes < (std::size_t{8} << 20) ? Cache::use : Cache::bypass;
}

namespace kernels {

/// Less than this is not worth a fence, and the C library copies it with vectors anyway.
inline constexpr std::size_t kLeastLongCopy = 2048;

/// For at least `kLeastLongCopy` bytes.
void copy_long(std::span<const std::byte> from, std::byte* to, Cache cache);

/// A `memcpy` that can write past the caches, and is fast wherever the two ranges lie.
inline void copy(std::span<const std::byte> from, std::byte* to, Cache cache = Cache::use) {
  if (from.size() >= kLeastLongCopy) return copy_long(from, to, cache);
  std::ranges::copy(from, to);
}

}  // namespace kernels
}  // namespace roundel
