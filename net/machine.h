#pragma once

#include <span>
#include <string>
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
  bool operator==(const Machine&) const = default;
};

struct Interface {
  std::string name;
  Address address;
};

/// Returns one entry for each address of each interface that is up, IPv4 first. Link-local IPv6
/// addresses are left out, because other hosts cannot use them.
std::vector<Interface> interfaces();

/// Returns the addresses of the named interfaces, or all non-loopback addresses if `names` is
/// empty. Throws if there are none.
std::vector<Address> reachable_addresses(std::span<const std::string> names);

}  // namespace roundel::net
