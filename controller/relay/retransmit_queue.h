#pragma once

#include <cstdint>
#include <deque>
#include <utility>

#include "base/wire.h"

namespace roundel {

/// What one end has given to a relay, until the other end's `RelayAck` says that it has arrived.
template <typename Message>
class RetransmitQueue {
 public:
  void keep(Message message) { kept_.push_back(std::move(message)); }

  /// Forgets the messages before the one with this number.
  void acknowledge(std::uint64_t count) {
    if (count < first_ || count - first_ > kept_.size()) {
      throw wire::malformed("a receipt does not fit what was sent");
    }
    for (; first_ < count; ++first_) kept_.pop_front();
  }

  /// The number of the first that it has.
  [[nodiscard]] std::uint64_t first() const { return first_; }
  std::deque<Message> take() { return std::exchange(kept_, {}); }

 private:
  std::deque<Message> kept_;
  std::uint64_t first_ = 0;
};

}  // namespace roundel
