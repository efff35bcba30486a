#include "net/bootstrap/rendezvous.h"

#include <algorithm>
#include <utility>

#include "net/authentication.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kTimeoutHint =
    ". If it is only slow to start, raise ROUNDEL_START_TIMEOUT or --start-timeout";

Credentials credentials_of(const LaunchInfo& launch_info) {
  return {.token = launch_info.token, .service = "rendezvous"};
}

/// Listens on the first free port of the list. A host name does not tell which interface clients
/// will arrive on, so this listens on all unless the address is a literal loopback address.
File open_listener(const std::string& address) {
  if (address.starts_with('@')) return listen_at(Address::parse(address));
  for (std::vector<std::string> left = split(address, ','); true; left.erase(left.begin())) {
    const Endpoint endpoint = Endpoint::parse(left.front());
    const std::vector<Address> literal = endpoint.literal();
    const bool is_loopback = !literal.empty() && literal.front().is_loopback();
    try {
      return listen_at(is_loopback ? literal.front() : any_address(endpoint.port));
    } catch (const Error&) {
      if (left.size() == 1) throw;
    }
  }
}

std::vector<Address> resolve(const std::string& address) {
  if (address.starts_with('@')) return {Address::parse(address)};
  std::vector<Address> addresses;
  for (const std::string& endpoint : split(address, ',')) {
    std::ranges::copy(Endpoint::parse(endpoint).resolve(), std::back_inserter(addresses));
  }
  return addresses;
}

/// Rank 0's side of the rendezvous.
class RendezvousServer {
 public:
  RendezvousServer(EventLoop& loop, RendezvousOptions& options, RankConnections& connections)
      : loop_(loop),
        options_(options),
        job_(options.launch_info),
        waiter_(loop, options.timeout, options.on_wait),
        ranks_(static_cast<std::size_t>(job_.size)),
        connections_(connections) {
    ranks_.front() = options.own_info;
  }

  RendezvousResult run() {
    try {
      if (job_.size > 1) accept_ranks();
    } catch (const Error& error) {
      // If interrupted, rank 0 only disconnects. The others then report that it gave up.
      if (error.code() != ErrorCode::interrupted) send_all({.refusal = error});
      throw;
    }
    const Welcome welcome{.host = job_.host,
                          .is_one_machine = std::ranges::count(ranks_, ranks_.front().machine,
                                                               &PeerInfo::machine) == job_.size,
                          .generation = options_.generation};
    send_all(welcome);
    return {welcome, std::move(ranks_)};
  }

 private:
  void accept_ranks() {
    File listener = std::move(options_.listener);
    Acceptor acceptor(loop_, listener ? std::move(listener) : open_listener(job_.address),
                      credentials_of(job_), ranks_.size());
    while (connections_.all().size() + 1 < ranks_.size()) {
      if (!waiter_.wait()) throw timeout_error();
      for (Acceptor::Client& client : acceptor.accept()) handle_hello(std::move(client));
      connections_.for_each_readable([this](Rank rank, Connection& connection) {
        if (connection.read() || connection.has_hung_up()) throw disconnect_error(rank);
      });
    }
  }

  void handle_hello(Acceptor::Client client) {
    Hello hello;
    try {
      hello = decode_hello(bytes_of(client.message));
    } catch (const Error&) {
      return;
    }
    if (const auto reason = refusal_reason(hello)) {
      last_refusal_ = concat(". A process on ", hello.introduction.host, " was refused: ", *reason);
      return client.connection.send(encode(Welcome{.refusal = invalid_argument(*reason)}), waiter_);
    }
    ranks_[static_cast<std::size_t>(hello.rank)] = std::move(hello.introduction);
    connections_.add(hello.rank, std::move(client.connection));
  }

  [[nodiscard]] std::optional<std::string> refusal_reason(const Hello& hello) const {
    if (hello.version != ROUNDEL_VERSION) {
      return concat("rank ", hello.rank, " (", hello.introduction.host, ") runs Roundel ",
                    hello.version, ", but rank 0 (", job_.host, ") runs " ROUNDEL_VERSION);
    }
    if (hello.size != job_.size || hello.rank <= 0 || hello.rank >= job_.size) {
      return concat("a job of ", job_.size, " has no place for rank ", hello.rank, " of ",
                    hello.size);
    }
    if (connections_.all().contains(hello.rank)) return concat("rank ", hello.rank, " is taken");
    return std::nullopt;
  }

  void send_all(const Welcome& welcome) {
    const std::string message = encode(welcome);
    Waiter waiter(loop_, options_.timeout, options_.on_wait);
    for (const auto& [rank, connection] : connections_.all()) connection.send(message, waiter);
  }

  [[nodiscard]] Error timeout_error() const {
    std::vector<Rank> missing;
    for (Rank rank = 1; rank < job_.size; ++rank) {
      if (!connections_.all().contains(rank)) missing.push_back(rank);
    }
    return {ErrorCode::peer,
            concat(missing.size() == 1 ? "rank " : "ranks ", join(missing, ", "),
                   job_.address.starts_with('@') ? concat(" (", job_.host, ") did not call init")
                                                 : " did not call init, or reach rank 0,",
                   " within ", options_.timeout.value_or(0s),
                   last_refusal_.empty() ? kTimeoutHint : last_refusal_),
            missing};
  }

  [[nodiscard]] Error disconnect_error(Rank rank) const {
    return {ErrorCode::peer,
            concat("rank ", rank, " (", ranks_[static_cast<std::size_t>(rank)].host,
                   ") died or gave up while it waited for the others"),
            {rank}};
  }

  EventLoop& loop_;
  RendezvousOptions& options_;
  const LaunchInfo& job_;
  Waiter waiter_;
  std::vector<PeerInfo> ranks_;
  RankConnections& connections_;
  std::string last_refusal_;
};

template <typename... Words>
Error rank0_error(const LaunchInfo& job, const Words&... words) {
  const std::string place = job.address.starts_with('@') ? job.host : "at " + job.address;
  return {ErrorCode::peer, concat("rank 0 (", place, ") ", words...), {kCoordinatorRank}};
}

Connection connect_to_server(EventLoop& loop, const RendezvousOptions& options) {
  const LaunchInfo& job = options.launch_info;
  const Duration timeout = options.timeout.value_or(0s);
  Waiter waiter(loop, options.timeout, options.on_wait);
  std::vector<Address> addresses;
  // A container's host name may appear in DNS only after its peers have started.
  while ((addresses = resolve(job.address)).empty()) {
    if (!waiter.wait()) throw rank0_error(job, "has a host name that does not resolve");
  }
  Connector connector(loop, addresses, credentials_of(job));
  if (std::optional<Connection> connection = connector.connect(waiter))
    return *std::move(connection);
  if (job.address.starts_with('@')) {
    throw rank0_error(job, "did not call init within ", timeout, kTimeoutHint);
  }
  throw rank0_error(job, "did not call init within ", timeout, ", or cannot be reached (",
                    connector.describe_attempts(), ")", kTimeoutHint);
}

RendezvousResult run_client(EventLoop& loop, const RendezvousOptions& options,
                            RankConnections& connections) {
  const LaunchInfo& job = options.launch_info;
  Connection server = connect_to_server(loop, options);
  // Rank 0 should time out first, because it can name the missing ranks.
  Waiter waiter(loop, extended(options.timeout, 2s), options.on_wait);
  server.send(encode(Hello{ROUNDEL_VERSION, job.rank, job.size, options.own_info}), waiter);
  std::optional<std::string> answer;
  while (!(answer = server.read())) {
    if (server.has_hung_up()) throw rank0_error(job, "died or gave up");
    if (!waiter.wait()) {
      throw rank0_error(job, "did not answer within ", options.timeout.value_or(0s));
    }
  }
  Welcome welcome = decode_welcome(bytes_of(*answer));
  if (welcome.refusal) throw Error(*welcome.refusal);
  connections.add(kCoordinatorRank, std::move(server));
  return {.welcome = std::move(welcome)};
}

}  // namespace

RendezvousResult rendezvous(EventLoop& loop, RendezvousOptions& options,
                            RankConnections& connections) {
  if (options.launch_info.rank != kCoordinatorRank) return run_client(loop, options, connections);
  return RendezvousServer(loop, options, connections).run();
}

}  // namespace roundel::net
