#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "net/frames.h"
#include "net/poller.h"

namespace roundel::net {

/// A connection before the job runs, on which whole messages are sent and read by one thread. It
/// never reads past a message, so the socket can be handed on at any time.
class Connection {
 public:
  Connection(File socket, std::size_t largest_message)
      : socket_(std::move(socket)), reader_(largest_message) {}

  /// A peer that has gone or does not read is not reported here, but by the next read.
  void send(std::string_view message, Poller& patience, const File& attachment = {}) const;
  /// Nothing if no message is complete yet. Throws if the bytes are not one.
  std::optional<std::string> read();

  [[nodiscard]] bool has_hung_up() const { return hung_up_; }
  [[nodiscard]] const File& socket() const { return socket_; }
  File take_socket() { return std::move(socket_); }
  /// What came with the messages so far.
  File take_attachment() { return std::move(attachment_); }

 private:
  File socket_;
  FrameReader reader_;
  File attachment_;
  bool hung_up_ = false;
};

}  // namespace roundel::net
