#include "ops/transport/tcp/tcp_transport.h"

#include <utility>

namespace roundel {
namespace {

constexpr std::size_t kTcpCapacity = std::size_t{1} << 20;
/// A peer that shuts down closes its connections. By this time, the coordinator has told this rank
/// to stop waiting for that peer's ballot.
constexpr Duration kTimeForShutdownNews = std::chrono::seconds(1);

}  // namespace

TcpTransport::TcpTransport(Options options, const Settings& settings)
    : Transport(settings, static_cast<Rank>(options.addresses.size()), kTcpCapacity, options.spin),
      options_(std::move(options)),
      listener_(std::move(options_.listener), options_.credentials.of_rank(options_.rank),
                options_.addresses.size(), [this] { wake(); }) {}

void TcpTransport::send(Transfer& transfer) {
  tcp::Stream& stream = activate(transfer.peer);
  stream.send(transfer);
  stream.write(epoch());
}

void TcpTransport::receive(Transfer& transfer) {
  activate(transfer.peer).receive(transfer);
}

void TcpTransport::abandon() noexcept {
  for (const auto& [peer, stream] : active_) stream->abandon();
  active_.clear();
}

std::string TcpTransport::connect(Rank peer, Timeout timeout, const WaitCallback& on_wait) {
  const tcp::Stream& stream = stream_to(peer);
  net::Waiter waiter(loop_, timeout, on_wait);
  for (advance_connections(); !stream.is_attached(); advance_connections()) {
    if (!waiter.wait()) return connecting_.at(peer).connector.describe_attempts();
  }
  return "";
}

bool TcpTransport::test(Transfer& transfer) {
  const auto is_attached = [](const auto& each) { return each.second->is_attached(); };
  if (!std::ranges::all_of(active_, is_attached)) advance_connections();
  std::erase_if(active_, [this](const auto& each) {
    each.second->write(epoch());
    each.second->read(epoch());
    return each.second->is_idle();
  });
  return transfer.is_done;
}

void TcpTransport::sleep(Duration /*waited*/, Duration limit) {
  for (const auto& [peer, stream] : active_) stream->watch();
  loop_.wait(limit);
}

std::vector<Transport::LostLink> TcpTransport::find_lost_links() {
  const Duration limit = silence_limit().value_or(Duration::max());
  std::vector<LostLink> lost;
  for (const auto& [peer, stream] : active_) {
    if (const auto attempt = connecting_.find(peer); attempt != connecting_.end()) {
      auto& [connector, stopwatch] = attempt->second;
      if (stopwatch.elapsed() < limit) continue;
      lost.push_back({peer, concat("it cannot connect (", connector.describe_attempts(), ")")});
    } else if (const auto closed = stream->time_closed()) {
      if (*closed >= kTimeForShutdownNews) lost.push_back({peer, "its TCP connection has closed"});
    } else if (stream->is_attached() && stream->silence() >= limit) {
      lost.push_back({peer, concat("its TCP connection has been silent for ", limit)});
    }
  }
  return lost;
}

tcp::Stream& TcpTransport::stream_to(Rank peer) {
  const auto [found, is_new] = streams_.try_emplace(peer);
  if (is_new && peer < options_.rank) {
    const std::string& addresses = options_.addresses.at(static_cast<std::size_t>(peer));
    connecting_.try_emplace(peer, net::Connector(loop_, net::parse_addresses(split(addresses, ',')),
                                                 options_.credentials.of_rank(peer)));
  }
  return found->second;
}

tcp::Stream& TcpTransport::activate(Rank peer) {
  return *active_.try_emplace(peer, &stream_to(peer)).first->second;
}

void TcpTransport::advance_connections() {
  for (net::Link& link : listener_.take_links()) {
    streams_[link.peer].attach(loop_, std::move(link.socket), silence_limit());
  }
  for (auto attempt = connecting_.begin(); attempt != connecting_.end();) {
    std::optional<net::Connection> connection = attempt->second.connector.advance();
    if (!connection) {
      ++attempt;
      continue;
    }
    connection->send_short(to_text(options_.rank));
    streams_.at(attempt->first).attach(loop_, connection->take_socket(), silence_limit());
    attempt = connecting_.erase(attempt);
  }
}

}  // namespace roundel
