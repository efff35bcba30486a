#pragma once

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "base/wire.h"

namespace roundel {

/// Collects encoded messages for each peer, and packs them into frames of about 1 MiB.
class SendQueue {
 public:
  /// Returns a writer for one message, which will not be split between frames.
  wire::Writer to(Rank peer) {
    std::vector<wire::Bytes>& messages = messages_[peer];
    if (messages.empty() || messages.back().size() >= kMessageTarget) messages.emplace_back();
    return wire::Writer(messages.back());
  }

  /// Calls `send(peer, bytes)` for each frame, and empties the queue.
  template <typename Send>
  void deliver(Send send) {
    for (auto& [peer, messages] : std::exchange(messages_, {})) {
      for (wire::Bytes& bytes : messages) send(peer, std::move(bytes));
    }
  }

 private:
  static constexpr std::size_t kMessageTarget = std::size_t{1} << 20;

  std::map<Rank, std::vector<wire::Bytes>> messages_;
};

}  // namespace roundel
