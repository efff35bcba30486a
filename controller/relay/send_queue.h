#pragma once

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "base/wire.h"

namespace roundel {

/// Collects what is to be sent to other ranks, in as few messages as is reasonable.
class SendQueue {
 public:
  /// For one item, which will not be split over messages.
  wire::Writer to(Rank peer) {
    std::vector<wire::Bytes>& messages = messages_[peer];
    if (messages.empty() || messages.back().size() >= kMessageTarget) messages.emplace_back();
    return wire::Writer(messages.back());
  }

  /// Calls `send(peer, bytes)` for each message, and forgets it.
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
