#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/file.h"
#include "base/ids.h"
#include "net/address.h"

// Nonblocking sockets. Unix ones are in the abstract namespace, so they leave no file behind.
namespace roundel::net {

/// A connection to another rank.
struct Link {
  Rank peer = 0;
  File socket;
};

/// This port on every address of the host, IPv6 too if it has that. 0 is any free port.
Address any_address(std::uint16_t port);

/// Keeps a TCP port from everyone but this user's `listen_at`, and itself refuses connections.
File reserve(const Address& address);
File listen_at(const Address& address);
/// Nothing if no one is calling. On a Unix socket, another user's calls are hung up on.
File accept_from(const File& listener);

/// Begins to connect, and throws if that fails at once. The socket turns writable when it is done.
File begin_connect(const Address& address);
/// Whether the connection stands yet. Throws if it has failed, or leads to another user.
bool is_connected(const File& socket);

/// Sends as much as fits, with a copy of `attachment` if that is open. Returns how much it was, or
/// nothing if the peer has gone.
std::optional<std::size_t> send_some(int socket, std::span<const std::byte> head,
                                     std::span<const std::byte> tail, const File& attachment = {});
/// Returns how much there was to read, or nothing at the end of the stream.
std::optional<std::size_t> receive_some(int socket, std::span<std::byte> into, File& attachment);
/// Whether TCP still holds bytes that it has not sent. Closing the socket might lose them.
bool has_unsent(int socket);

/// Checks, without waiting, whether any descriptor has one of poll's `events` or an error.
bool is_ready(int descriptor, short events);

File bind_datagrams(const Address& address);
/// Drops the datagram if nobody takes it.
void send_datagram(const Address& address, std::span<const std::byte> datagram);

}  // namespace roundel::net
