#include "net/machine.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <memory>
#include <set>

#include "base/error.h"

namespace roundel::net {

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  if (::gethostname(name.data(), name.size() - 1) != 0) throw errno_error("get the host's name");
  return name.data();
}

Machine Machine::current() {
  Machine machine;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> machine.kernel)) {
    machine.kernel = host_name();
  }
  std::error_code ignored;
  machine.network = std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored);
  return machine;
}

std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw errno_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, &::freeifaddrs);
  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      const Address address(each->ifa_addr,
                            family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
      if ((each->ifa_flags & IFF_UP) == 0 || address.host().starts_with("fe80:")) continue;
      found.push_back({each->ifa_name, address});
    }
  }
  return found;
}

std::vector<std::string> local_endpoints(std::span<const std::string> names, std::uint16_t port) {
  std::vector<std::string> endpoints;
  std::set<std::string> present;
  for (const auto& [name, address] : interfaces()) {
    present.insert(name);
    if (names.empty() ? !address.is_loopback() : std::ranges::count(names, name) != 0) {
      endpoints.push_back(to_text(address.with_port(port)));
    }
  }
  if (!endpoints.empty()) return endpoints;
  if (names.empty()) throw Error(ErrorCode::system, "it has no network interface but loopback");
  throw invalid_argument("it has none of the network interfaces ", join(names, ", "),
                         ". Those that are up and have an address are ", join(present, ", "));
}

}  // namespace roundel::net
