#pragma once

#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "net/address.h"

// Identifies the local machine and its network interfaces.
namespace roundel::net {

std::string host_name();

/// Processes with the same `kernel` share CPUs. If they also share the `network` namespace, they
/// can connect by loopback and Unix sockets, and can therefore set up shared memory.
struct Machine {
  std::string kernel;
  std::string network;

  static Machine current();
  static auto fields(auto& self) { return std::tie(self.kernel, self.network); }
  auto operator<=>(const Machine&) const = default;
};

struct Interface {
  std::string name;
  Address address;
};

/// Returns one entry for each address of each interface that is up, IPv4 first. Link-local IPv6
/// addresses are left out, because other hosts cannot use them.
std::vector<Interface> interfaces();

/// Returns "address:port" for the named interfaces, or for all but loopback if `names` is empty.
/// Throws if there are none.
std::vector<std::string> local_endpoints(std::span<const std::string> names, std::uint16_t port);

}  // namespace roundel::net
