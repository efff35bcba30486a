#include "ops/transport/tcp/stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace roundel::tcp {
namespace {

msghdr message_of(std::span<iovec> pieces) {
  return {.msg_iov = pieces.data(), .msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX)};
}

void append(std::vector<iovec>& pieces, void* data, std::size_t size) {
  if (size != 0) pieces.push_back({.iov_base = data, .iov_len = size});
}

/// Drops `size` bytes from the front.
void consume(std::vector<iovec>& pieces, std::size_t size) {
  auto piece = pieces.begin();
  for (; piece != pieces.end() && size >= piece->iov_len; ++piece) size -= piece->iov_len;
  pieces.erase(pieces.begin(), piece);
  if (size == 0) return;
  pieces.front() = {.iov_base = static_cast<std::byte*>(pieces.front().iov_base) + size,
                    .iov_len = pieces.front().iov_len - size};
}

}  // namespace

Stream::Stream(net::EventLoop& loop, File socket, Timeout peer_timeout)
    : socket_(loop, std::move(socket)), peer_timeout_(peer_timeout) {
  if (!peer_timeout) return;
  // The peer's kernel answers these probes even while the peer is stopped or busy.
  constexpr int kProbes = 4;
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(*peer_timeout / kProbes).count();
  const auto period = static_cast<int>(std::clamp<std::int64_t>(seconds, 1, SHRT_MAX));
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPIDLE, &period, sizeof(period));
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPINTVL, &period, sizeof(period));
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPCNT, &kProbes, sizeof(kProbes));
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
}

Stream::~Stream() {
  ::recv(socket_.get(), nullptr, INT_MAX, MSG_TRUNC);
}

void Stream::send(std::span<std::byte> bytes) {
  if (outgoing_.empty()) {
    out_header_ = {.epoch = epoch_, .size = 0};
    append(outgoing_, unsent_tail_.data(), unsent_tail_.size());
    append(outgoing_, &out_header_, sizeof(out_header_));
  }
  out_header_.size += static_cast<std::uint32_t>(bytes.size());
  append(outgoing_, bytes.data(), bytes.size());
}

void Stream::receive(std::span<std::byte> into) {
  append(incoming_, into.data(), into.size());
}

bool Stream::advance() {
  if (is_sending() && !has_ended()) write();
  if (is_receiving() && !has_ended()) read();
  return !is_sending() && !is_receiving();
}

void Stream::rewind() {
  ++epoch_;
  incoming_.clear();
  if (outgoing_.empty()) return;
  std::vector<std::byte> tail;
  for (const iovec& piece : outgoing_) {
    const auto* const bytes = static_cast<const std::byte*>(piece.iov_base);
    tail.insert(tail.end(), bytes, bytes + piece.iov_len);
  }
  unsent_tail_ = std::move(tail);
  outgoing_.clear();
}

void Stream::watch() const {
  if (is_receiving() && !has_ended()) socket_.watch_readable();
  if (is_sending() && !has_ended()) socket_.watch_writable();
}

Duration Stream::time_lost() const {
  if (ended_at_) return Clock::now() - *ended_at_;
  // Keepalive probes pause while data is unacknowledged, and TCP would retransmit for 15 minutes.
  tcp_info info{};
  socklen_t size = sizeof(info);
  ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  if (!peer_timeout_ || (info.tcpi_retransmits == 0 && info.tcpi_probes < 2)) return {};
  return std::chrono::milliseconds(info.tcpi_last_ack_recv) - *peer_timeout_;
}

void Stream::write() {
  const msghdr message = message_of(outgoing_);
  consume(outgoing_, bytes_transferred(::sendmsg(socket_.get(), &message, MSG_NOSIGNAL)));
  if (outgoing_.empty()) unsent_tail_.clear();
}

void Stream::read() {
  for (std::size_t size = 1; size != 0 && is_receiving();) {
    if (header_read_ < sizeof(Header)) {
      iovec rest{reinterpret_cast<std::byte*>(&in_header_) + header_read_,
                 sizeof(Header) - header_read_};
      header_read_ += size = read_into({&rest, 1});
      continue;
    }
    if (in_header_.epoch == epoch_) {
      consume(incoming_, size = read_into(incoming_));
    } else {
      // With this flag, TCP drops the bytes rather than copy them.
      iovec discard{nullptr, in_header_.size};
      size = read_into({&discard, 1}, MSG_TRUNC);
    }
    in_header_.size -= static_cast<std::uint32_t>(size);
    if (in_header_.size == 0) header_read_ = 0;
  }
}

std::size_t Stream::read_into(std::span<iovec> pieces, int flags) {
  msghdr message = message_of(pieces);
  return bytes_transferred(::recvmsg(socket_.get(), &message, flags));
}

std::size_t Stream::bytes_transferred(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (result == 0 || (errno != EAGAIN && errno != EINTR)) ended_at_ = Clock::now();
  return 0;
}

}  // namespace roundel::tcp
