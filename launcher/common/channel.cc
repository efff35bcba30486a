#include "launcher/common/channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace roundel::launcher {

void Channel::send(std::string_view message) {
  backlog_ += as_text(net::frame_header(net::Channel::rendezvous, message.size()));
  backlog_ += message;
  flush();
}

void Channel::flush() {
  if (backlog() == 0) return;
  const ssize_t size = ::write(output_.get(), &backlog_[sent_], backlog());
  if (size < 0 && errno == EAGAIN) return output_.watch_writable();
  // If the peer has gone, drop the backlog. `receive` reports the loss.
  sent_ = size < 0 ? backlog_.size() : sent_ + static_cast<std::size_t>(size);
  if (sent_ >= backlog()) backlog_.erase(0, std::exchange(sent_, 0));
  if (backlog() != 0) output_.watch_writable();
}

void Channel::hang_up() {
  ::shutdown(output_.get(), SHUT_WR);
}

void Channel::close() {
  input_ = {};
  output_ = {};
}

bool Channel::receive() {
  const std::span<std::byte> space = reader_.space();
  const ssize_t size = ::read(input_.get(), space.data(), space.size());
  if (size > 0) reader_.filled(static_cast<std::size_t>(size));
  ended_ = size == 0 || (size < 0 && errno != EAGAIN);
  if (!ended_) input_.watch_readable();
  return size > 0;
}

std::optional<std::string_view> Channel::next() {
  const std::optional<net::Frame> frame = reader_.next();
  return frame ? std::optional(as_text(frame->payload)) : std::nullopt;
}

}  // namespace roundel::launcher
