#include "launcher/agent/routes.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "net/machine.h"
#include "net/socket.h"

namespace roundel::launcher {

Routes::Routes(net::EventLoop& loop, const std::string& token, Settings settings)
    : loop_(loop), credentials_{.token = token, .door = "probe"}, settings_(std::move(settings)) {
  if (!settings_.interfaces.empty()) net::reachable_addresses(settings_.interfaces);
}

Listening Routes::listen(bool on_loopback) {
  const net::Address where = on_loopback ? net::Address::parse("127.0.0.1:0") : net::any_address(0);
  reserved_port_ = net::reserve(where);
  const net::Acceptor& acceptor =
      acceptor_.emplace(loop_, net::listen_at(where), credentials_, limits::kRanks);
  const std::uint16_t port = net::Address::of(acceptor.listener()).port();

  Listening listening{.port = net::Address::of(reserved_port_).port()};
  for (const net::Address& address :
       on_loopback ? std::vector{where} : net::reachable_addresses(settings_.interfaces)) {
    listening.addresses.push_back(to_text(address.with_port(port)));
  }
  return listening;
}

std::vector<std::string> Routes::offer() {
  const auto is_outward = [](const net::Interface& each) { return !each.address.is_loopback(); };
  // A machine without a network can still hold a whole job.
  if (std::ranges::none_of(net::interfaces(), is_outward)) return {};
  reserved_port_ = net::reserve(net::any_address(0));
  std::vector<std::string> addresses;
  for (const net::Address& address : net::reachable_addresses(settings_.interfaces)) {
    addresses.push_back(to_text(address.with_port(net::Address::of(reserved_port_).port())));
  }
  return addresses;
}

std::uint16_t Routes::set_port_aside() {
  spare_port_ = net::reserve(net::any_address(0));
  // Which is the option that other programs listen with.
  const int on = 1;
  if (::setsockopt(spare_port_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
    throw errno_error("set a port aside");
  }
  return net::Address::of(spare_port_).port();
}

void Routes::probe(const std::vector<std::string>& addresses) {
  connector_.emplace(loop_, net::parse_addresses(addresses), credentials_);
  watch_ = Stopwatch();
}

std::optional<Route> Routes::advance() {
  if (acceptor_) acceptor_->admit();
  if (!connector_) return std::nullopt;
  if (const std::optional<net::Connection> line = connector_->advance()) {
    connector_.reset();
    return Route{.from = line->local_address().host(), .to = line->peer_address().host()};
  }
  if (settings_.start_timeout && watch_.elapsed() >= *settings_.start_timeout) {
    throw Error(ErrorCode::peer,
                concat("it cannot reach the first host (", connector_->account(), ")"));
  }
  return std::nullopt;
}

}  // namespace roundel::launcher
