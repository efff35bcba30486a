#pragma once

#include <array>
#include <cstddef>
#include <mutex>

#include "base/descriptor.h"
#include "base/non_movable.h"

namespace roundel {

/// Makes this rank's descriptors. Programs repeat their calls, so it keeps recent ones of single
/// tensors, and hands out the same again without allocating. Thread-safe.
class DescriptorCache : NonMovable {
 public:
  /// `fill` gets a descriptor that has its defaults, but for the `tensors`, which it must set.
  template <typename Fill>
  SharedDescriptor make(Fill fill) {
    const std::scoped_lock lock(mutex_);
    clear_draft();
    fill(draft_);
    return share_draft();
  }

 private:
  static constexpr std::size_t kWays = 4;
  static constexpr std::size_t kRows = 1024;

  /// The descriptors whose hashes lead here, the latest first.
  struct Row {
    std::array<std::size_t, kWays> hashes{};
    std::array<SharedDescriptor, kWays> descriptors;
  };

  void clear_draft();
  SharedDescriptor share_draft();

  std::mutex mutex_;
  /// Kept for its memory.
  Descriptor draft_;
  std::array<Row, kRows> rows_;
};

}  // namespace roundel
