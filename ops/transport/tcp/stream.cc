#include "ops/transport/tcp/stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/wire.h"

namespace roundel::tcp {
namespace {

msghdr message_of(std::span<iovec> pieces) {
  return {.msg_iov = pieces.data(), .msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX)};
}

std::span<std::byte> bytes_of(const iovec& piece) {
  return {static_cast<std::byte*>(piece.iov_base), piece.iov_len};
}

/// Drops `size` bytes from the front.
void consume(std::vector<iovec>& pieces, std::size_t size) {
  auto piece = pieces.begin();
  for (; piece != pieces.end() && size >= piece->iov_len; ++piece) size -= piece->iov_len;
  pieces.erase(pieces.begin(), piece);
  if (size == 0) return;
  const std::span rest = bytes_of(pieces.front()).subspan(size);
  pieces.front() = {.iov_base = rest.data(), .iov_len = rest.size()};
}

void scatter(std::span<const std::byte> from, std::span<const iovec> pieces) {
  for (auto piece = pieces.begin(); !from.empty(); ++piece) {
    const std::size_t size = std::min(from.size(), piece->iov_len);
    std::memcpy(piece->iov_base, from.data(), size);
    from = from.subspan(size);
  }
}

}  // namespace

Stream::~Stream() {
  if (socket_) ::recv(socket_.get(), nullptr, INT_MAX, MSG_TRUNC);
}

void Stream::attach(net::EventLoop& loop, File socket, Timeout silence_limit) {
  socket_ = net::WatchedFile(loop, std::move(socket));
  if (!silence_limit) return;
  constexpr int kProbes = 6;
  const auto seconds = std::chrono::floor<std::chrono::seconds>(*silence_limit / 4).count();
  const auto period = static_cast<int>(std::clamp<std::int64_t>(seconds, 1, SHRT_MAX));
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPIDLE, &period, sizeof(period));
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPINTVL, &period, sizeof(period));
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPCNT, &kProbes, sizeof(kProbes));
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
}

void Stream::write(std::uint32_t epoch) {
  while (socket_ && !closed_at_ && !sends_.empty()) {
    if (outgoing_.empty()) begin_sending(*sends_.front(), epoch);
    const msghdr message = message_of(outgoing_);
    consume(outgoing_, bytes_transferred(::sendmsg(socket_.get(), &message, MSG_NOSIGNAL)));
    if (!outgoing_.empty()) return;
    unsent_tail_.clear();
    sends_.front()->is_done = true;
    sends_.pop_front();
  }
}

void Stream::read(std::uint32_t epoch) {
  while (socket_ && !receives_.empty()) {
    if (frame_bytes_left_ == 0 && !begin_receiving(epoch)) return;
    const bool is_wanted = !incoming_.empty();
    frame_bytes_left_ -= read_payload();
    if (frame_bytes_left_ != 0) return;
    if (!is_wanted) continue;
    incoming_.clear();
    receives_.front()->is_done = true;
    receives_.pop_front();
  }
}

void Stream::abandon() {
  if (!outgoing_.empty()) {
    std::vector<std::byte> tail;
    for (const iovec& piece : outgoing_) {
      const std::span bytes = bytes_of(piece);
      tail.insert(tail.end(), bytes.begin(), bytes.end());
    }
    unsent_tail_ = std::move(tail);
  }
  outgoing_.clear();
  incoming_.clear();
  sends_.clear();
  receives_.clear();
}

void Stream::watch() const {
  if (closed_at_) return;
  if (!receives_.empty()) socket_.watch_readable();
  if (!sends_.empty()) socket_.watch_writable();
}

std::optional<Duration> Stream::time_closed() const {
  return closed_at_ ? std::optional(Clock::now() - *closed_at_) : std::nullopt;
}

Duration Stream::silence() const {
  // Keepalive probes pause while data is unacknowledged, and TCP would retransmit for 15 minutes.
  tcp_info info{};
  socklen_t size = sizeof(info);
  ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  if (info.tcpi_retransmits == 0 && info.tcpi_probes < 2) return {};
  return std::chrono::milliseconds(info.tcpi_last_ack_recv);
}

void Stream::begin_sending(const Transfer& transfer, std::uint32_t epoch) {
  out_header_ = {epoch, static_cast<std::uint32_t>(transfer.tag), transfer.size};
  if (!unsent_tail_.empty()) outgoing_.push_back({unsent_tail_.data(), unsent_tail_.size()});
  outgoing_.push_back({&out_header_, sizeof(out_header_)});
  outgoing_.insert(outgoing_.end(), transfer.pieces.begin(), transfer.pieces.end());
}

bool Stream::begin_receiving(std::uint32_t epoch) {
  if (unread_.size() < sizeof(Header)) {
    const std::size_t kept = unread_.size();
    std::ranges::copy(unread_, read_ahead_.begin());
    iovec space{read_ahead_.data() + kept, read_ahead_.size() - kept};
    unread_ = std::span(read_ahead_).first(kept + read_into({&space, 1}));
    if (unread_.size() < sizeof(Header)) return false;
  }
  Header header{};
  std::memcpy(&header, unread_.data(), sizeof(header));
  unread_ = unread_.subspan(sizeof(header));
  frame_bytes_left_ = header.size;

  Transfer& transfer = *receives_.front();
  const bool is_ballot = header.tag == static_cast<std::uint32_t>(Tag::ballot);
  if (header.epoch != epoch || (is_ballot && transfer.tag == Tag::data)) return true;
  const bool fits = is_ballot ? header.size <= transfer.size
                              : transfer.tag == Tag::data && header.size == transfer.size;
  if (!fits) throw wire::malformed(concat("rank ", transfer.peer, " sent an unexpected message"));
  transfer.size = header.size;
  incoming_.assign(transfer.pieces.begin(), transfer.pieces.end());
  if (is_ballot) incoming_.front().iov_len = header.size;
  return true;
}

std::size_t Stream::read_payload() {
  const std::size_t buffered = std::min(unread_.size(), frame_bytes_left_);
  const bool is_wanted = !incoming_.empty();
  if (is_wanted) {
    scatter(unread_.first(buffered), incoming_);
    consume(incoming_, buffered);
  }
  unread_ = unread_.subspan(buffered);
  if (buffered == frame_bytes_left_) return buffered;
  if (!is_wanted) {
    // With this flag, TCP drops the bytes rather than copy them.
    iovec discard{nullptr, frame_bytes_left_ - buffered};
    return buffered + read_into({&discard, 1}, MSG_TRUNC);
  }
  const std::size_t size = read_into(incoming_);
  consume(incoming_, size);
  return buffered + size;
}

std::size_t Stream::read_into(std::span<iovec> pieces, int flags) {
  msghdr message = message_of(pieces);
  return bytes_transferred(::recvmsg(socket_.get(), &message, flags));
}

std::size_t Stream::bytes_transferred(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (!closed_at_ && (result == 0 || (errno != EAGAIN && errno != EINTR))) {
    closed_at_ = Clock::now();
  }
  return 0;
}

}  // namespace roundel::tcp
