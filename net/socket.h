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

/// The wildcard address, dual-stack if the host has IPv6. Port 0 picks any free port.
Address any_address(std::uint16_t port);

/// Binds a TCP port without listening, so that only this user's `listen_at` can take it.
File reserve(const Address& address);
File listen_at(const Address& address);
/// Returns a closed file if no connection is pending. Drops other users' Unix connections.
File accept_from(const File& listener);

/// Starts to connect, and throws if that fails at once. The socket becomes writable when done.
File begin_connect(const Address& address);
/// Throws if the attempt has failed, or has reached another user's Unix socket.
bool is_connected(const File& socket);

/// Sends as much as fits, and passes `attachment` if that is open. Returns the number of bytes
/// sent, or nothing if the peer has gone.
std::optional<std::size_t> send_some(int socket, std::span<const std::byte> head,
                                     std::span<const std::byte> tail, const File& attachment = {});
/// Returns the number of bytes read, which may be 0, or nothing at the end of the stream.
std::optional<std::size_t> receive_some(int socket, std::span<std::byte> into, File& attachment);
/// Makes TCP take no more bytes while it holds this many unsent ones. Other sockets are unchanged.
void limit_unsent(const File& socket, int bytes);
/// Whether TCP still holds bytes that it has not sent. Closing the socket might lose them.
bool has_unsent(int socket);

/// Checks, without waiting, whether a descriptor has one of poll's `events`, or an error.
bool is_ready(int descriptor, short events);

File bind_datagrams(const Address& address);
/// Silently drops the datagram if it cannot be delivered.
void send_datagram(const Address& address, std::span<const std::byte> datagram);

}  // namespace roundel::net
