#pragma once

#include <cstdint>
#include <deque>
#include <utility>

#include "base/wire.h"

namespace roundel {

/// Keeps the messages sent through a relay until a `RelayAck` confirms that they have arrived.
template <typename Message>
class RetransmitQueue {
 public:
  void keep(Message message) { kept_.push_back(std::move(message)); }

  /// Drops the messages whose sequence numbers are below `count`.
  void acknowledge(std::uint64_t count) {
    if (count < first_ || count - first_ > kept_.size()) {
      throw wire::malformed("a RelayAck does not fit what was sent");
    }
    for (; first_ < count; ++first_) kept_.pop_front();
  }

  /// The sequence number of the oldest message kept.
  [[nodiscard]] std::uint64_t first() const { return first_; }
  std::deque<Message> take() { return std::exchange(kept_, {}); }

 private:
  std::deque<Message> kept_;
  std::uint64_t first_ = 0;
};

}  // namespace roundel
