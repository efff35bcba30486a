#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/limits.h"
#include "net/event_loop.h"
#include "net/frames.h"

namespace roundel::launcher {

/// One end of the message stream between the launcher and an agent. It never blocks.
class Channel {
 public:
  /// `input` and `output` may be duplicates of one socket.
  Channel(net::EventLoop& loop, File input, File output)
      : input_(loop, std::move(input)), output_(loop, std::move(output)) {}

  [[nodiscard]] const net::WatchedFile& input() const { return input_; }

  void send(std::string_view message);
  /// Writes as much of the backlog as fits.
  void flush();
  [[nodiscard]] std::size_t backlog() const { return backlog_.size() - sent_; }
  /// Closes the sending direction, so that the peer reads the end of the stream.
  void hang_up();
  /// Nothing can be sent or received afterwards.
  void close();

  /// Reads the available bytes, and returns whether there were any.
  bool receive();
  /// Returns the next complete message, which is valid until the next `receive`.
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
