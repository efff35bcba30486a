#include "net/bootstrap/rendezvous.h"

#include <algorithm>
#include <utility>

#include "net/authentication.h"
#include "net/socket.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kRemedy =
    ". If it is only slow to start, raise ROUNDEL_START_TIMEOUT or --start-timeout";

Credentials credentials_of(const LaunchInfo& launch_info) {
  return {.token = launch_info.token, .door = "rendezvous"};
}

/// At the first port that is free. A host's name says nothing about the interface that callers
/// arrive on, so only a loopback address narrows where it listens.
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

/// Rank 0's side.
class Host {
 public:
  Host(EventLoop& loop, Attendance& attendance)
      : loop_(loop),
        attendance_(attendance),
        job_(attendance.launch_info),
        waiter_(loop, attendance.timeout, attendance.on_wait),
        ranks_(static_cast<std::size_t>(job_.size)) {
    ranks_.front() = attendance.introduction;
  }

  Assembly assemble() {
    try {
      if (job_.size > 1) gather();
    } catch (const Error& error) {
      // A rank that was interrupted just leaves, which the others report in their own words.
      if (error.code() != ErrorCode::interrupted) answer_all({.refusal = error});
      throw;
    }
    answer_all({.ranks = ranks_, .generation = attendance_.generation});
    return {std::move(ranks_), attendance_.generation, std::move(admitted_)};
  }

 private:
  void gather() {
    File listener = std::move(attendance_.listener);
    Acceptor acceptor(loop_, listener ? std::move(listener) : open_listener(job_.address),
                      credentials_of(job_), ranks_.size());
    while (admitted_.size() + 1 < ranks_.size()) {
      if (!waiter_.wait()) throw absence();
      for (auto& [rank, line] : admitted_) {
        if (line.read() || line.has_hung_up()) throw departure(rank);
      }
      for (Acceptor::Guest& guest : acceptor.admit()) hear(std::move(guest));
    }
  }

  void hear(Acceptor::Guest guest) {
    Hello hello;
    try {
      hello = decode_hello(bytes_of(guest.message));
    } catch (const Error&) {
      return;
    }
    if (const auto flaw = find_flaw(hello)) {
      turned_away_ = concat(". A process on ", hello.introduction.host, " was refused: ", *flaw);
      return guest.line.send(encode(Welcome{.refusal = invalid_argument(*flaw)}), waiter_);
    }
    ranks_[static_cast<std::size_t>(hello.rank)] = std::move(hello.introduction);
    admitted_.emplace(hello.rank, std::move(guest.line));
  }

  [[nodiscard]] std::optional<std::string> find_flaw(const Hello& hello) const {
    if (hello.version != ROUNDEL_VERSION) {
      return concat("rank ", hello.rank, " (", hello.introduction.host, ") runs Roundel ",
                    hello.version, ", but rank 0 (", job_.host, ") runs " ROUNDEL_VERSION);
    }
    if (hello.size != job_.size || hello.rank <= 0 || hello.rank >= job_.size) {
      return concat("a job of ", job_.size, " has no place for rank ", hello.rank, " of ",
                    hello.size);
    }
    if (admitted_.contains(hello.rank)) return concat("rank ", hello.rank, " is taken");
    return std::nullopt;
  }

  void answer_all(const Welcome& welcome) {
    const std::string message = encode(welcome);
    Waiter waiter(loop_, attendance_.timeout, attendance_.on_wait);
    for (const auto& [rank, line] : admitted_) line.send(message, waiter);
  }

  [[nodiscard]] Error absence() const {
    std::vector<Rank> missing;
    for (Rank rank = 1; rank < job_.size; ++rank) {
      if (!admitted_.contains(rank)) missing.push_back(rank);
    }
    return {ErrorCode::peer,
            concat(missing.size() == 1 ? "rank " : "ranks ", join(missing, ", "),
                   job_.address.starts_with('@') ? concat(" (", job_.host, ") did not call init")
                                                 : " did not call init, or reach rank 0,",
                   " within ", attendance_.timeout.value_or(0s),
                   turned_away_.empty() ? kRemedy : turned_away_),
            missing};
  }

  [[nodiscard]] Error departure(Rank rank) const {
    return {ErrorCode::peer,
            concat("rank ", rank, " (", ranks_[static_cast<std::size_t>(rank)].host,
                   ") died or gave up while it waited for the others"),
            {rank}};
  }

  EventLoop& loop_;
  Attendance& attendance_;
  const LaunchInfo& job_;
  Waiter waiter_;
  std::vector<PeerInfo> ranks_;
  std::map<Rank, Connection> admitted_;
  std::string turned_away_;
};

template <typename... Words>
Error blame_host(const LaunchInfo& job, const Words&... words) {
  const std::string place = job.address.starts_with('@') ? job.host : "at " + job.address;
  return {ErrorCode::peer, concat("rank 0 (", place, ") ", words...), {kCoordinatorRank}};
}

Connection call_host(EventLoop& loop, const Attendance& attendance) {
  const LaunchInfo& job = attendance.launch_info;
  const Duration timeout = attendance.timeout.value_or(0s);
  Waiter waiter(loop, attendance.timeout, attendance.on_wait);
  std::vector<Address> addresses;
  // The name of a container may be published after its peers have started.
  while ((addresses = resolve(job.address)).empty()) {
    if (!waiter.wait()) throw blame_host(job, "has a host name that does not resolve");
  }
  Connector connector(loop, addresses, credentials_of(job));
  do {
    if (std::optional<Connection> line = connector.advance()) return std::move(*line);
  } while (waiter.wait());
  if (job.address.starts_with('@')) {
    throw blame_host(job, "did not call init within ", timeout, kRemedy);
  }
  throw blame_host(job, "did not call init within ", timeout, ", or cannot be reached (",
                   connector.account(), ")", kRemedy);
}

Assembly visit_host(EventLoop& loop, const Attendance& attendance) {
  const LaunchInfo& job = attendance.launch_info;
  Connection host = call_host(loop, attendance);
  // Rank 0 knows who is missing.
  Waiter waiter(loop, extended(attendance.timeout, 2s), attendance.on_wait);
  host.send(encode(Hello{ROUNDEL_VERSION, job.rank, job.size, attendance.introduction}), waiter);
  std::optional<std::string> answer;
  while (!(answer = host.read())) {
    if (host.has_hung_up()) throw blame_host(job, "died or gave up");
    if (!waiter.wait()) {
      throw blame_host(job, "did not answer within ", attendance.timeout.value_or(0s));
    }
  }
  Welcome welcome = decode_welcome(bytes_of(*answer));
  if (welcome.refusal) throw Error(*welcome.refusal);
  Assembly assembly{.ranks = std::move(welcome.ranks), .generation = welcome.generation};
  assembly.lines.emplace(kCoordinatorRank, std::move(host));
  return assembly;
}

}  // namespace

Assembly assemble(EventLoop& loop, Attendance& attendance) {
  if (attendance.launch_info.rank == kCoordinatorRank) return Host(loop, attendance).assemble();
  return visit_host(loop, attendance);
}

}  // namespace roundel::net
