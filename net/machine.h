#pragma once

#include <span>
#include <string>
#include <vector>

#include "net/address.h"

// What this process can find out about where it runs.
namespace roundel::net {

std::string host_name();

/// Processes with the same kernel share its processors. If they also share a network namespace,
/// they can reach each other by loopback and Unix sockets, and so share memory.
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

/// One for each address of each interface that is up, IPv4 first. Link-local IPv6 addresses are
/// left out, since they mean nothing to another host.
std::vector<Interface> interfaces();

/// The addresses at which other hosts might reach this one: those of the named interfaces, or with
/// no names, all but loopback. Throws if there are none.
std::vector<Address> reachable_addresses(std::span<const std::string> names);

}  // namespace roundel::net
