#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/limits.h"
#include "net/event_loop.h"
#include "net/frames.h"

namespace roundel::launcher {

/// One end of the stream of messages between the launcher and an agent. It never blocks.
class Channel {
 public:
  /// The two may be copies of one socket.
  Channel(net::EventLoop& loop, File input, File output)
      : input_(loop, std::move(input)), output_(loop, std::move(output)) {}

  [[nodiscard]] const net::WatchedFile& input() const { return input_; }

  void send(std::string_view message);
  /// Writes as much of the backlog as fits.
  void flush();
  [[nodiscard]] std::size_t backlog() const { return backlog_.size() - sent_; }
  /// Ends the other side's input.
  void hang_up();
  /// Nothing can be sent or received afterwards.
  void close();

  /// Reads what has arrived. Returns whether anything had.
  bool receive();
  /// The next whole message, which lasts until the next `receive`.
  std::optional<std::string_view> next();
  [[nodiscard]] bool has_ended() const { return ended_; }

 private:
  net::WatchedFile input_;
  net::WatchedFile output_;
  net::FrameReader reader_{limits::kMessageBytes};
  std::string backlog_;
  std::size_t sent_ = 0;
  bool ended_ = false;
};

}  // namespace roundel::launcher
