#include "launcher/agent/route_finder.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "net/socket.h"

namespace roundel::launcher {

RouteFinder::RouteFinder(net::EventLoop& loop, const std::string& token, Settings settings)
    : loop_(loop),
      credentials_{.token = token, .service = "probe"},
      settings_(std::move(settings)) {
  if (!settings_.interfaces.empty()) net::local_endpoints(settings_.interfaces, 0);
}

Listening RouteFinder::listen(bool on_loopback) {
  const net::Address where = on_loopback ? net::Address::parse("127.0.0.1:0") : net::any_address(0);
  rendezvous_port_ = net::reserve(where);
  File listener = net::listen_at(where);
  const net::Address bound = net::Address::of(listener);
  acceptor_.emplace(loop_, std::move(listener), credentials_, limits::kRanks);
  return {.addresses = on_loopback ? std::vector{to_text(bound)}
                                   : net::local_endpoints(settings_.interfaces, bound.port()),
          .port = net::Address::of(rendezvous_port_).port()};
}

std::vector<std::string> RouteFinder::reserve_rendezvous_port() {
  const auto is_external = [](const net::Interface& each) { return !each.address.is_loopback(); };
  // A machine without a network can still run a single-host job.
  if (std::ranges::none_of(net::interfaces(), is_external)) return {};
  rendezvous_port_ = net::reserve(net::any_address(0));
  return net::local_endpoints(settings_.interfaces, net::Address::of(rendezvous_port_).port());
}

std::uint16_t RouteFinder::reserve_store_port() {
  store_port_ = net::reserve(net::any_address(0));
  // Other programs, such as PyTorch's store, bind with SO_REUSEADDR and not SO_REUSEPORT.
  const int on = 1;
  if (::setsockopt(store_port_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
    throw errno_error("set a port aside");
  }
  return net::Address::of(store_port_).port();
}

void RouteFinder::probe(const std::vector<std::string>& addresses) {
  connector_.emplace(loop_, net::parse_addresses(addresses), credentials_);
  stopwatch_ = Stopwatch();
}

std::optional<Route> RouteFinder::advance() {
  if (acceptor_) acceptor_->accept();
  if (!connector_) return std::nullopt;
  if (const std::optional<net::Connection> connection = connector_->advance()) {
    connector_.reset();
    return Route{.from = connection->local_address().host(),
                 .to = connection->peer_address().host()};
  }
  if (settings_.start_timeout && stopwatch_.elapsed() >= *settings_.start_timeout) {
    throw Error(ErrorCode::peer,
                concat("it cannot reach the first host (", connector_->describe_attempts(), ")"));
  }
  return std::nullopt;
}

}  // namespace roundel::launcher
