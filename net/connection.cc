#include "net/connection.h"

namespace roundel::net {

void Connection::send(std::string_view message, Waiter& waiter, const File& attachment) const {
  const FrameHeader header = frame_header(Channel::rendezvous, message.size());
  const std::string frame = concat(as_text(header), message);
  const File none;
  for (std::size_t done = 0; done < frame.size();) {
    const auto sent =
        send_some(socket_.get(), bytes_of(frame).subspan(done), {}, done == 0 ? attachment : none);
    if (!sent) return;
    done += *sent;
    if (*sent != 0) continue;
    socket_.watch_writable();
    if (!waiter.wait()) return;
  }
}

void Connection::send_short(std::string_view message) const {
  send_some(socket_.get(), frame_header(Channel::rendezvous, message.size()), bytes_of(message));
}

std::optional<std::string> Connection::read() {
  while (true) {
    const auto size = receive_some(socket_.get(), reader_.space_within_frame(), attachment_);
    hung_up_ = !size;
    if (size) socket_.watch_readable();
    if (!size || *size == 0) return std::nullopt;
    reader_.filled(*size);
    if (const auto frame = reader_.next()) return std::string(as_text(frame->payload));
  }
}

std::vector<Link> to_links(Connections connections) {
  std::vector<Link> links;
  for (auto& [peer, connection] : connections) links.push_back({peer, connection.take_socket()});
  return links;
}

}  // namespace roundel::net
