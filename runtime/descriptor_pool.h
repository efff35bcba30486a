#pragma once

#include <array>
#include <cstddef>
#include <mutex>

#include "base/descriptor.h"
#include "base/non_movable.h"

namespace roundel {

/// Builds this rank's descriptors. Applications repeat their calls, so recent single-tensor
/// descriptors are kept in a set-associative cache, and reused without allocating. Thread-safe.
class DescriptorPool : NonMovable {
 public:
  /// `fill` gets a descriptor with default values, except for `tensors`, which it must overwrite.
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

  /// One set of the cache, newest first.
  struct Row {
    std::array<std::size_t, kWays> hashes{};
    std::array<SharedDescriptor, kWays> descriptors;
  };

  void clear_draft();
  SharedDescriptor share_draft();

  std::mutex mutex_;
  /// Scratch space, kept to reuse its allocations.
  Descriptor draft_;
  std::array<Row, kRows> rows_;
};

}  // namespace roundel
