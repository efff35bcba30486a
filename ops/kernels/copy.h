#pragma once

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

/// Less than this is not worth the fence that ends it.
inline constexpr std::size_t kLeastStreamBytes = 4096;

/// A `memcpy` that writes past the caches.
void stream(std::span<const std::byte> from, std::byte* to);

}  // namespace kernels
}  // namespace roundel
