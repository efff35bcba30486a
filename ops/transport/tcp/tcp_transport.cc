#include "ops/transport/tcp/tcp_transport.h"

#include <utility>

#include "base/thread.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// A closed connection usually means that the peer died, which the controller reports on every
/// rank. The connection itself is reported only if the controller says nothing for this long.
constexpr Duration kTimeForControllerReport = 3s;

}  // namespace

TcpTransport::TcpTransport(std::vector<net::Link> links, Topology topology,
                           const Settings& settings, Duration spin)
    : Transport(settings.staging_bytes, kNetworkCapacity, topology.size()),
      topology_(std::move(topology)),
      spin_(spin) {
  for (net::Link& link : std::exchange(links, {})) {
    streams_.try_emplace(link.peer, loop_, std::move(link.socket), settings.peer_timeout);
  }
}

std::byte* TcpTransport::begin_round(const WaitCallback& /*on_wait*/) {
  throw_if_interrupted();
  buffer_.resize(3 * capacity());
  return buffer_.data();
}

void TcpTransport::post(std::span<const Transfer> sends, std::span<Transfer> receives) {
  for (const Transfer& transfer : sends) {
    activate(transfer.peer).send(std::span(buffer_).subspan(transfer.offset, transfer.size));
  }
  std::byte* inbox = buffer_.data() + capacity();
  for (Transfer& transfer : receives) {
    activate(transfer.peer).receive({inbox, transfer.size});
    transfer.data = std::exchange(inbox, inbox + transfer.size);
  }
  advance();
}

void TcpTransport::await(std::span<Transfer> /*receives*/, const WaitCallback& on_wait) {
  if (spin_until(spin_, [this] { return advance(); })) return;
  Stopwatch stopwatch;
  for (Duration next_callback = kWaitPeriod; !advance();) {
    throw_if_interrupted();
    if (const Duration waited = stopwatch.elapsed(); waited >= next_callback) {
      next_callback = waited + kWaitPeriod;
      on_wait();
      check_connections(waited);
    }
    for (const auto& [peer, stream] : active_) stream->watch();
    loop_.wait();
  }
}

void TcpTransport::interrupt() {
  set_interrupted(true);
  loop_.post();
}

void TcpTransport::rewind() {
  for (auto& [peer, stream] : streams_) stream.rewind();
  active_.clear();
  set_interrupted(false);
}

tcp::Stream& TcpTransport::activate(Rank peer) {
  return *active_.try_emplace(peer, &streams_.at(peer)).first->second;
}

bool TcpTransport::advance() {
  std::erase_if(active_, [](const auto& each) { return each.second->advance(); });
  return active_.empty();
}

void TcpTransport::check_connections(Duration waited) {
  if (waited < kTimeForControllerReport) return;
  for (const auto& [peer, stream] : active_) {
    if (stream->time_lost() < kTimeForControllerReport) continue;
    throw Error(ErrorCode::peer, concat("it lost its TCP connection to ", topology_.name(peer)),
                {peer});
  }
}

}  // namespace roundel
