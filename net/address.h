#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/text.h"

namespace roundel::net {

/// A socket address: an IP address and port, or a name in the abstract Unix namespace.
class Address {
 public:
  Address() = default;
  /// Converts an IPv4-mapped IPv6 address, as a dual-stack socket reports it, back to IPv4.
  Address(const sockaddr* address, socklen_t size);

  /// Reads "@name", "192.0.2.1:80" or "[2001:db8::1]:80", as `to_text` writes them.
  static Address parse(std::string_view text);
  static Address of(const File& socket);
  static Address of_peer(const File& socket);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const { return size_; }
  [[nodiscard]] int family() const { return storage_.ss_family; }

  // Only for IP addresses.
  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::uint16_t port() const;
  [[nodiscard]] Address with_port(std::uint16_t port) const;
  [[nodiscard]] bool is_loopback() const;

 private:
  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

using roundel::to_text;
std::string to_text(const Address& address);
std::vector<Address> parse_addresses(const std::vector<std::string>& texts);

/// A host, by name or address, and a port.
struct Endpoint {
  std::string host;
  std::uint16_t port = 0;

  /// Reads "node1:80" or "[2001:db8::1]:80".
  static Endpoint parse(std::string_view text);
  /// Parses the host without a name lookup. Empty if the host is not an IP address.
  [[nodiscard]] std::vector<Address> literal() const;
  /// Looks the host up, which may block. Empty if the name is unknown.
  [[nodiscard]] std::vector<Address> resolve() const;
};

std::string to_text(const Endpoint& endpoint);
/// Moves the "host:port" entries of `host` to the front, where a `Connector` tries them first.
std::vector<std::string> preferring(std::string_view host, std::vector<std::string> endpoints);

}  // namespace roundel::net
