#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "launcher/common/protocol.h"
#include "net/connection.h"
#include "net/inspection_address.h"

namespace roundel::launcher {

/// The variable that gives an elastic worker its agent's address.
inline constexpr std::string_view kRelayVariable = "ROUNDEL_LOBBY";
using net::kWorkerVariable;

/// Forwards messages between the launcher and this host's workers, without blocking.
/// Workers connect to a Unix socket and send their id, since wrappers like `conda run` close
/// inherited pipes.
class MessageRelay {
 public:
  MessageRelay(net::EventLoop& loop, std::string address);

  [[nodiscard]] const std::string& address() const { return address_; }
  /// Whether any worker had connected by the last `take`.
  [[nodiscard]] bool was_used() const { return was_used_; }
  std::vector<WorkerMessage> take();
  void deliver(const WorkerMessage& message) const;

 private:
  struct Client {
    net::Connection connection;
    std::optional<WorkerId> worker;
  };

  /// Returns whether the client is still connected.
  static bool receive(Client& client, std::vector<WorkerMessage>& messages);

  net::EventLoop& loop_;
  std::string address_;
  net::WatchedFile listener_;
  std::list<Client> clients_;
  bool was_used_ = false;
};

}  // namespace roundel::launcher
