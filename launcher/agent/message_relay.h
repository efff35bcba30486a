#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "launcher/common/protocol.h"
#include "net/connection.h"

namespace roundel::launcher {

/// Where the workers of an elastic job find their agent, and what each of them is called.
inline constexpr std::string_view kLobbyVariable = "ROUNDEL_LOBBY";
inline constexpr std::string_view kWorkerVariable = "ROUNDEL_WORKER";

/// Carries notes between the launcher and this host's workers, unread. It is a Unix socket rather
/// than an inherited pipe, since wrappers such as `conda run` close those. A worker's first message
/// is its number. It never blocks.
class Lobby {
 public:
  explicit Lobby(net::EventLoop& loop);

  [[nodiscard]] const std::string& address() const { return address_; }
  std::vector<Note> take();
  void deliver(const Note& note) const;

 private:
  struct Guest {
    net::Connection line;
    std::optional<WorkerId> worker;
  };

  /// Returns whether it is still there.
  static bool hear(Guest& guest, std::vector<Note>& notes);

  net::EventLoop& loop_;
  std::string address_;
  net::WatchedFile listener_;
  std::list<Guest> guests_;
};

}  // namespace roundel::launcher
