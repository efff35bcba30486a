#include "net/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"

namespace roundel::net {
namespace {

/// Room for one file descriptor beside a message.
struct alignas(cmsghdr) AncillaryData {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};

  void attach_to(msghdr& message) {
    message.msg_control = bytes.data();
    message.msg_controllen = bytes.size();
  }
};

void set_option(const File& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof(value));
}

int get_option(const File& socket, int option) {
  int value = 0;
  socklen_t size = sizeof(value);
  ::getsockopt(socket.get(), SOL_SOCKET, option, &value, &size);
  return value;
}

File open_socket(const Address& address, int type) {
  File socket = File::checked(::socket(address.family(), type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                              "open a socket");
  // Accepted sockets inherit this.
  if (address.family() != AF_UNIX) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

File bind_socket(File socket, const Address& address) {
  if (address.family() == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), address.get(), address.size()) != 0) {
    throw errno_error(concat("listen at ", address));
  }
  return socket;
}

/// TCP does not reveal the peer's user, so there only the token protects the job.
bool is_other_user(const File& socket) {
  if (get_option(socket, SO_DOMAIN) != AF_UNIX) return false;
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
         peer.uid != ::geteuid();
}

Error connect_error(int cause) {
  return {ErrorCode::peer, std::generic_category().message(cause)};
}

bool would_block() {
  return errno == EAGAIN || errno == EINTR;
}

iovec to_iovec(std::span<const std::byte> bytes) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): sendmsg only reads it.
  return {.iov_base = const_cast<std::byte*>(bytes.data()), .iov_len = bytes.size()};
}

}  // namespace

Address any_address(std::uint16_t port) {
  const bool has_ipv6 = static_cast<bool>(File(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)));
  return Address::parse(has_ipv6 ? "[::]:0" : "0.0.0.0:0").with_port(port);
}

File reserve(const Address& address) {
  File socket = bind_socket(open_socket(address, SOCK_STREAM), address);
  // Set after binding, or the kernel might pick a port that another job of this user has reserved.
  set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
  return socket;
}

File listen_at(const Address& address) {
  File socket = open_socket(address, SOCK_STREAM);
  if (address.family() != AF_UNIX && address.port() != 0) {
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
  }
  socket = bind_socket(std::move(socket), address);
  if (::listen(socket.get(), SOMAXCONN) != 0) throw errno_error(concat("listen at ", address));
  return socket;
}

File accept_from(const File& listener) {
  File socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  // Other errors affect only that one connection.
  if (!socket && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)) {
    throw errno_error("accept a connection");
  }
  return socket && !is_other_user(socket) ? std::move(socket) : File();
}

File begin_connect(const Address& address) {
  File socket = open_socket(address, SOCK_STREAM);
  if (::connect(socket.get(), address.get(), address.size()) != 0 && errno != EINPROGRESS) {
    throw connect_error(errno);
  }
  return socket;
}

bool is_connected(const File& socket) {
  if (!is_ready(socket.get(), POLLOUT)) return false;
  if (const int cause = get_option(socket, SO_ERROR)) throw connect_error(cause);
  if (is_other_user(socket)) throw Error(ErrorCode::peer, "another user listens there");
  return true;
}

std::optional<std::size_t> send_some(int socket, std::span<const std::byte> head,
                                     std::span<const std::byte> tail, const File& attachment) {
  std::array parts{to_iovec(head), to_iovec(tail)};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  AncillaryData ancillary;
  if (attachment) {
    ancillary.attach_to(message);
    cmsghdr* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof(int));
    const int descriptor = attachment.get();
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  }
  const ssize_t sent = ::sendmsg(socket, &message, MSG_NOSIGNAL);
  if (sent >= 0) return sent;
  if (would_block()) return 0;
  return std::nullopt;
}

std::optional<std::size_t> receive_some(int socket, std::span<std::byte> into, File& attachment) {
  iovec buffer{.iov_base = into.data(), .iov_len = into.size()};
  msghdr message{.msg_iov = &buffer, .msg_iovlen = 1};
  AncillaryData ancillary;
  ancillary.attach_to(message);
  const ssize_t received = ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (received < 0 && would_block()) return 0;
  if (received <= 0) return std::nullopt;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message);
      header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
    attachment = File(descriptor);
  }
  return received;
}

void limit_unsent(const File& socket, int bytes) {
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, bytes);
}

bool has_unsent(int socket) {
  int bytes = 0;
  return ::ioctl(socket, SIOCOUTQNSD, &bytes) == 0 && bytes > 0;
}

bool is_ready(int descriptor, short events) {
  pollfd query{.fd = descriptor, .events = events, .revents = 0};
  return ::poll(&query, 1, 0) > 0;
}

File bind_datagrams(const Address& address) {
  return bind_socket(open_socket(address, SOCK_DGRAM), address);
}

void send_datagram(const Address& address, std::span<const std::byte> datagram) {
  ::sendto(open_socket(address, SOCK_DGRAM).get(), datagram.data(), datagram.size(), MSG_NOSIGNAL,
           address.get(), address.size());
}

}  // namespace roundel::net
