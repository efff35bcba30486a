#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace roundel {

/// Whether a copy uses ordinary or non-temporal stores. An ordinary store first fetches its cache
/// line from memory or another core, which is half the time of a copy too large for the caches.
enum class Cache : std::uint8_t { use, bypass };

/// Chooses the stores for an operation that writes `bytes` on this rank.
inline Cache cache_for(std::size_t bytes) {
  return bytes < (std::size_t{8} << 20) ? Cache::use : Cache::bypass;
}

namespace kernels {

/// A shorter copy does not repay a store fence, and the C library vectorizes it anyway.
inline constexpr std::size_t kMinLongCopy = 2048;

/// For at least `kMinLongCopy` bytes.
void copy_long(std::span<const std::byte> from, std::byte* to, Cache cache);

/// A `memcpy` that can bypass the caches, and is fast for any relative alignment of the ranges.
inline void copy(std::span<const std::byte> from, std::byte* to, Cache cache = Cache::use) {
  if (from.size() >= kMinLongCopy) return copy_long(from, to, cache);
  std::ranges::copy(from, to);
}

}  // namespace kernels
}  // namespace roundel
