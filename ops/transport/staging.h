#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#include "base/error.h"
#include "base/ids.h"

namespace roundel {

/// Staging buffers and their slots are aligned to this, so a slot boundary never splits an element.
inline constexpr std::size_t kCacheLine = 64;

/// Rounds a staging buffer's size down to whole cache lines, with at least two slots for each rank.
inline std::size_t fit_capacity(std::size_t wanted, Rank ranks) {
  return std::max(wanted / kCacheLine, 2 * static_cast<std::size_t>(ranks)) * kCacheLine;
}

/// The size of each of `slots` equal slots in `capacity` bytes.
inline std::size_t slot_size(std::size_t capacity, std::size_t slots) {
  return capacity / slots / kCacheLine * kCacheLine;
}

/// What a wait throws once its transport has been interrupted.
inline Error transfer_interrupted() {
  return {ErrorCode::aborted, "the transfer was interrupted"};
}

using StagingBuffer = std::shared_ptr<std::byte>;

/// Hands out buffers of one size, and reuses each once all other owners have dropped it. Pages that
/// are never touched take no memory. Not thread-safe.
class StagingPool {
 public:
  explicit StagingPool(std::size_t bytes) : bytes_(bytes) {}

  [[nodiscard]] std::size_t buffer_bytes() const { return bytes_; }

  StagingBuffer take() {
    const auto is_free = [](const StagingBuffer& buffer) { return buffer.use_count() == 1; };
    if (const auto found = std::ranges::find_if(buffers_, is_free); found != buffers_.end()) {
      return *found;
    }
    static constexpr std::align_val_t kAlignment{kCacheLine};
    return buffers_.emplace_back(static_cast<std::byte*>(::operator new(bytes_, kAlignment)),
                                 [](std::byte* memory) { ::operator delete(memory, kAlignment); });
  }

 private:
  std::size_t bytes_;
  std::vector<StagingBuffer> buffers_;
};

}  // namespace roundel
