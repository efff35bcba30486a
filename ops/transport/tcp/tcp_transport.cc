#include "ops/transport/tcp/tcp_transport.h"

// Boost 1.74 uses std::exchange without including this.
#include <utility>
// clang-format off
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
// clang-format on
#include <map>

#include "base/thread.h"
#include "ops/transport/tcp/stream.h"

namespace roundel {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;
using Descriptor = asio::posix::stream_descriptor;

/// When a connection ends, the peer has most likely died, and the controller is about to say so on
/// every rank. Only if it stays silent is the connection itself to blame.
constexpr Duration kTimeForVerdict = 3s;

/// Wakes the context when a stream can go on.
class Connection : NonMovable {
 public:
  Connection(asio::io_context& context, File socket, Timeout peer_timeout)
      : stream_(socket.get(), peer_timeout), descriptor_(context, socket.release()) {}
  ~Connection() { stream_.discard_input(); }

  tcp::Stream& stream() { return stream_; }

  void watch() {
    if (stream_.is_receiving()) watch(Descriptor::wait_read, watches_input_);
    if (stream_.is_sending()) watch(Descriptor::wait_write, watches_output_);
  }

 private:
  void watch(Descriptor::wait_type event, bool& watches) {
    if (stream_.has_ended() || std::exchange(watches, true)) return;
    descriptor_.async_wait(event, [&watches](boost::system::error_code) { watches = false; });
  }

  tcp::Stream stream_;
  Descriptor descriptor_;
  bool watches_input_ = false;
  bool watches_output_ = false;
};

}  // namespace

struct TcpTransport::State {
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  std::map<Rank, Connection> connections;
  /// Those that are not through with the current round.
  std::map<Rank, Connection*> busy;

  tcp::Stream& use(Rank peer) {
    return busy.try_emplace(peer, &connections.at(peer)).first->second->stream();
  }
};

TcpTransport::TcpTransport(std::vector<net::Link> links, Topology topology, const Options& options)
    : Transport(fit_capacity(options.staging_bytes != 0 ? options.staging_bytes : kNetworkCapacity,
                             topology.size())),
      topology_(std::move(topology)),
      options_(options),
      state_(std::make_unique<State>()) {
  for (net::Link& link : std::exchange(links, {})) {
    state_->connections.try_emplace(link.peer, state_->context, std::move(link.socket),
                                    options.peer_timeout);
  }
}

TcpTransport::~TcpTransport() = default;

std::byte* TcpTransport::begin_round(const WaitCallback& /*pulse*/) {
  throw_if_interrupted();
  buffer_.resize(3 * capacity());
  return buffer_.data();
}

void TcpTransport::post(std::span<const Parcel> sends, std::span<Parcel> receives) {
  for (const Parcel& parcel : sends) {
    state_->use(parcel.peer).send(std::span(buffer_).subspan(parcel.offset, parcel.size));
  }
  std::byte* inbox = buffer_.data() + capacity();
  for (Parcel& parcel : receives) {
    state_->use(parcel.peer).receive({inbox, parcel.size});
    parcel.data = std::exchange(inbox, inbox + parcel.size);
  }
  advance();
}

void TcpTransport::await(std::span<Parcel> /*receives*/, const WaitCallback& on_wait) {
  if (spin_until(options_.spin, [this] { return advance(); })) return;
  Stopwatch watch;
  for (Duration next_callback = kWaitPeriod; !advance();) {
    throw_if_interrupted();
    if (const Duration waited = watch.elapsed(); waited >= next_callback) {
      next_callback = waited + kWaitPeriod;
      on_wait();
      check_connections(waited);
    }
    for (const auto& [peer, connection] : state_->busy) connection->watch();
    state_->context.run_one_for(kWaitPeriod);
    state_->context.poll();
  }
}

void TcpTransport::interrupt() {
  set_interrupted(true);
  asio::post(state_->context, [] {});
}

void TcpTransport::rewind() {
  for (auto& [peer, connection] : state_->connections) connection.stream().rewind();
  state_->busy.clear();
  set_interrupted(false);
}

bool TcpTransport::advance() {
  std::erase_if(state_->busy, [](const auto& each) { return each.second->stream().advance(); });
  return state_->busy.empty();
}

void TcpTransport::check_connections(Duration waited) {
  if (waited < kTimeForVerdict) return;
  for (const auto& [peer, connection] : state_->busy) {
    if (connection->stream().time_lost() < kTimeForVerdict) continue;
    throw Error(ErrorCode::peer, concat("it lost its TCP connection to ", topology_.name(peer)),
                {peer});
  }
}

}  // namespace roundel
