#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "net/event_loop.h"
#include "net/frames.h"
#include "net/socket.h"

namespace roundel::net {

/// Exchanges whole messages during start-up, on the thread of its event loop. It never reads past
/// the end of a message, so the socket can be handed over between any two.
class Connection {
 public:
  Connection(EventLoop& loop, File socket, std::size_t max_message_bytes)
      : socket_(loop, std::move(socket)), reader_(max_message_bytes) {}

  /// Gives up silently if the peer has gone or `waiter` times out. The next read shows the failure.
  void send(std::string_view message, Waiter& waiter, const File& attachment = {}) const;
  /// Sends without waiting, for a short message that is sure to fit in the socket's buffer.
  void send_short(std::string_view message) const;
  /// Returns nothing if no message is complete yet, and throws on a malformed frame. The event loop
  /// wakes when there is more to read.
  std::optional<std::string> read();
  /// Only valid between two messages.
  void set_max_message_bytes(std::size_t bytes) { reader_ = FrameReader(bytes); }

  [[nodiscard]] bool has_hung_up() const { return hung_up_; }
  [[nodiscard]] const WatchedFile& socket() const { return socket_; }
  [[nodiscard]] Address local_address() const { return Address::of(socket_.file()); }
  [[nodiscard]] Address peer_address() const { return Address::of_peer(socket_.file()); }
  File take_socket() { return socket_.release(); }
  /// The last descriptor that arrived with a message.
  File take_attachment() { return std::move(attachment_); }

 private:
  WatchedFile socket_;
  FrameReader reader_;
  File attachment_;
  bool hung_up_ = false;
};

using Connections = std::map<Rank, Connection>;

std::vector<Link> to_links(Connections connections);

}  // namespace roundel::net
