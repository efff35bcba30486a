#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "net/authentication.h"

namespace roundel::net {

/// Accepts and authenticates connections from other ranks on a thread of its own, so that a peer
/// can connect however busy this rank is. A client's first message is its rank. Thread-safe.
class PeerListener : NonMovable {
 public:
  /// `on_link` runs on the listener's thread whenever `take_links` has something new.
  PeerListener(File listener, Credentials credentials, std::size_t ranks,
               std::function<void()> on_link);
  ~PeerListener();

  /// Returns the links accepted since the last call. Throws if accepting has failed.
  std::vector<Link> take_links();

 private:
  void serve();

  EventLoop loop_;
  Acceptor acceptor_;
  std::function<void()> on_link_;

  std::mutex mutex_;
  std::vector<Link> links_;
  std::optional<Error> failure_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace roundel::net
