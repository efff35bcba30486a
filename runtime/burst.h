#pragma once

#include <chrono>
#include <cstddef>
#include <utility>

#include "runtime/base/time.h"

namespace roundel {

/// The requests that wait for company, until the program waits or this says that it is time.
///
/// A message and the wake-ups that follow cost as much as submitting dozens of tensors, and other
/// threads would take the requests out of this core's cache. That only pays if there is computing
/// or a long transfer to overlap.
class Burst {
 public:
  static constexpr Duration kPeriod = std::chrono::microseconds(500);

  void add(std::size_t bytes) {
    ++count_;
    ++recent_;
    bytes_ += bytes;
  }

  /// Asked once a period: whether the program is doing nothing but submit small tensors.
  bool goes_on() {
    return std::exchange(recent_, 0) >= kLeastRecent && count_ < kMostCount && bytes_ < kMostBytes;
  }

 private:
  static constexpr std::size_t kLeastRecent = 32;
  static constexpr std::size_t kMostCount = 2048;
  static constexpr std::size_t kMostBytes = std::size_t{4} << 20;

  std::size_t count_ = 0;
  std::size_t recent_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace roundel
