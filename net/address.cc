#include "net/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace roundel::net {
namespace {

constexpr std::size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;

template <typename Sockaddr>
Sockaddr read_as(const sockaddr* address) {
  Sockaddr value{};
  std::memcpy(&value, address, sizeof(value));
  return value;
}

template <typename Sockaddr>
Address to_address(const Sockaddr& value, std::size_t size = sizeof(Sockaddr)) {
  return {reinterpret_cast<const sockaddr*>(&value), static_cast<socklen_t>(size)};
}

template <typename Query>
Address query_address(Query query, const File& socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  if (query(socket.get(), reinterpret_cast<sockaddr*>(&storage), &size) != 0) {
    throw errno_error("get a socket's address");
  }
  return to_address(storage, size);
}

std::vector<Address> look_up(const Endpoint& endpoint, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(endpoint.host.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(first, &::freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    addresses.push_back(Address(each->ai_addr, each->ai_addrlen).with_port(endpoint.port));
  }
  return addresses;
}

}  // namespace

Address::Address(const sockaddr* address, socklen_t size) : size_(size) {
  std::memcpy(&storage_, address, size);
  if (family() != AF_INET6) return;
  const auto v6 = read_as<sockaddr_in6>(address);
  if (!IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) return;
  const sockaddr_in v4{AF_INET, v6.sin6_port, {v6.sin6_addr.s6_addr32[3]}, {}};
  std::memcpy(&storage_, &v4, size_ = sizeof(v4));
}

Address Address::parse(std::string_view text) {
  if (!text.starts_with('@')) {
    const std::vector<Address> found = Endpoint::parse(text).literal();
    if (found.empty()) throw invalid_argument("\"", text, "\" is not an IP address");
    return found.front();
  }
  sockaddr_un local{.sun_family = AF_UNIX, .sun_path = {}};
  if (text.size() > sizeof(local.sun_path)) {
    throw invalid_argument("the address \"", text, "\" is too long");
  }
  // The leading zero byte selects the abstract namespace.
  return to_address(local, kNameOffset + text.substr(1).copy(&local.sun_path[1], text.size()));
}

Address Address::of(const File& socket) {
  return query_address(&::getsockname, socket);
}

Address Address::of_peer(const File& socket) {
  return query_address(&::getpeername, socket);
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(get(), size_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// Both families keep the port in the same place.
static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));

std::uint16_t Address::port() const {
  return ntohs(read_as<sockaddr_in>(get()).sin_port);
}

Address Address::with_port(std::uint16_t port) const {
  auto changed = read_as<sockaddr_in6>(get());
  changed.sin6_port = htons(port);
  return to_address(changed, size_);
}

bool Address::is_loopback() const {
  return family() == AF_INET ? host().starts_with("127.") : host() == "::1";
}

std::string to_text(const Address& address) {
  if (address.family() != AF_UNIX) return to_text(Endpoint{address.host(), address.port()});
  const auto local = read_as<sockaddr_un>(address.get());
  return "@" + std::string(&local.sun_path[1], address.size() - kNameOffset);
}

std::vector<Address> parse_addresses(const std::vector<std::string>& texts) {
  std::vector<Address> addresses;
  std::ranges::transform(texts, std::back_inserter(addresses), &Address::parse);
  return addresses;
}

Endpoint Endpoint::parse(std::string_view text) {
  const std::size_t colon = std::min(text.rfind(':'), text.size());
  std::string_view host = text.substr(0, colon);
  const auto port = parse_number<std::uint16_t>(text.substr(std::min(colon + 1, text.size())));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || !port) throw invalid_argument("\"", text, "\" is not HOST:PORT");
  return {.host = std::string(host), .port = *port};
}

std::vector<Address> Endpoint::literal() const {
  return look_up(*this, AI_NUMERICHOST);
}

std::vector<Address> Endpoint::resolve() const {
  return look_up(*this, 0);
}

std::string to_text(const Endpoint& endpoint) {
  const bool is_ipv6 = endpoint.host.find(':') != std::string::npos;
  return concat(is_ipv6 ? "[" : "", endpoint.host, is_ipv6 ? "]:" : ":", endpoint.port);
}

std::vector<std::string> preferring(std::string_view host, std::vector<std::string> endpoints) {
  std::ranges::stable_partition(endpoints,
                                [&](auto& each) { return Endpoint::parse(each).host == host; });
  return endpoints;
}

}  // namespace roundel::net
