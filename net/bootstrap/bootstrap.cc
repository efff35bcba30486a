#include "net/bootstrap/bootstrap.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "net/bootstrap/mesh.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

/// One step of a collective, or the error that ends the bootstrap.
struct BootstrapMessage {
  std::optional<Error> error;
  std::string text;
  static auto fields(auto& self) { return std::tie(self.error, self.text); }
};

struct FetchRequest {
  Rank source = 0;
  std::string own;
  static auto fields(auto& self) { return std::tie(self.source, self.own); }
};

/// Names each host once.
struct HostTable {
  std::vector<std::string> names;
  std::vector<std::size_t> host_of_rank;
  static auto fields(auto& self) { return std::tie(self.names, self.host_of_rank); }
};

HostTable host_table_of(const std::vector<PeerInfo>& peers) {
  HostTable table;
  std::map<std::string, std::map<Machine, std::size_t>> known;
  for (const PeerInfo& peer : peers) {
    std::map<Machine, std::size_t>& namesakes = known[peer.host];
    const auto [host, is_new] = namesakes.try_emplace(peer.machine, table.names.size());
    const std::size_t count = namesakes.size();
    if (is_new) table.names.push_back(count == 1 ? peer.host : concat(peer.host, "#", count));
    table.host_of_rank.push_back(host->second);
  }
  return table;
}

Rank parent_of(Rank rank) {
  return std::max(rank - 1, 0) / Bootstrap::kFanOut;
}

std::vector<Rank> children_of(Rank rank, Rank size) {
  std::vector<Rank> children;
  for (Rank child = rank * Bootstrap::kFanOut + 1; child < size && parent_of(child) == rank;
       ++child) {
    children.push_back(child);
  }
  return children;
}

/// Only the launcher notices a rank that dies before it has connected to rank 0, so the launcher
/// must be able to cancel the wait.
RendezvousOptions with_launcher_cancellation(RendezvousOptions options) {
  if (options.launch_info.cancel_fd < 0) return options;
  options.on_wait = [cancel_fd = options.launch_info.cancel_fd,
                     on_wait = std::move(options.on_wait)] {
    on_wait();
    if (is_ready(cancel_fd, POLLIN)) throw Error(ErrorCode::peer, "the launcher has lost a rank");
  };
  return options;
}

}  // namespace

Bootstrap::Bootstrap(RendezvousOptions options)
    : options_(with_launcher_cancellation(std::move(options))),
      result_(rendezvous(loop_, options_, connections_)) {
  try {
    if (parent_of(launch_info().size - 1) != kCoordinatorRank) connect_tree();
    share_hosts();
  } catch (...) {
    fail(current_error());
    throw;
  }
}

std::string Bootstrap::name(Rank rank) const {
  const auto on = [rank](const std::string& host) {
    return concat("rank ", rank, " (", host, ")");
  };
  const auto index = static_cast<std::size_t>(rank);
  if (index < hosts_.size()) return on(hosts_[index]);
  if (index < peers().size()) return on(peers()[index].host);
  if (rank == kCoordinatorRank) return on(result_.welcome.host);
  return rank == launch_info().rank ? on(launch_info().host) : concat("rank ", rank);
}

Bootstrap::Listener Bootstrap::listen() const {
  const bool is_local = result_.welcome.is_one_machine;
  File socket = listen_at(is_local ? Address::parse("127.0.0.1:0") : any_address(0));
  const Address own = Address::of(socket);
  if (is_local) return {std::move(socket), to_text(own)};
  std::vector<std::string> endpoints = local_endpoints(options_.interfaces, own.port());
  // Addresses that have already been reached come first.
  for (const auto& [rank, connection] : connections_.all()) {
    endpoints = preferring(connection.local_address().host(), std::move(endpoints));
  }
  return {std::move(socket), join(endpoints, ",")};
}

std::vector<std::string> Bootstrap::gather(const std::string& own) {
  if (launch_info().rank != kCoordinatorRank) {
    send(connections_.all().at(kCoordinatorRank), std::nullopt, own);
    return {};
  }
  Waiter waiter = waiter_for_message();
  std::vector<std::string> all{own};
  for (Rank rank = 1; rank < launch_info().size; ++rank) all.push_back(receive(rank, waiter));
  return all;
}

std::string Bootstrap::scatter(const std::vector<std::string>& texts) {
  if (launch_info().rank != kCoordinatorRank) {
    Waiter waiter = waiter_for_message();
    return receive(kCoordinatorRank, waiter);
  }
  for (const auto& [rank, connection] : connections_.all()) {
    send(connection, std::nullopt, texts.at(static_cast<std::size_t>(rank)));
  }
  return texts.front();
}

std::string Bootstrap::broadcast(std::string text) {
  const Rank me = launch_info().rank;
  if (const Rank parent = parent_of(me); me != kCoordinatorRank) {
    Waiter waiter = waiter_for_message();
    if (parent == kCoordinatorRank) {
      text = receive(parent, waiter);
    } else {
      // If the parent has hung up, rank 0 reports why.
      std::optional<std::string> message;
      while (!(message = tree_.at(parent).read())) {
        if (!waiter.wait()) throw missing(parent);
      }
      text = wire::decode<BootstrapMessage>(bytes_of(*message)).text;
    }
  }
  for (const Rank child : children_of(me, launch_info().size)) {
    send((me == kCoordinatorRank ? connections_.all() : tree_).at(child), std::nullopt, text);
  }
  return text;
}

std::string Bootstrap::fetch(Rank source, const std::string& own) {
  std::vector<FetchRequest> requests;
  for (const std::string& each :
       gather(std::string(as_text(wire::encode(FetchRequest{source, own}))))) {
    requests.push_back(wire::decode<FetchRequest>(bytes_of(each)));
  }
  std::vector<std::string> answers;
  answers.reserve(requests.size());
  for (const FetchRequest& request : requests) {
    answers.push_back(requests.at(static_cast<std::size_t>(request.source)).own);
  }
  return scatter(answers);
}

std::vector<Link> Bootstrap::finish() {
  scatter(gather(""));
  return to_links(connections_.release());
}

void Bootstrap::check() {
  loop_.wait(0s);
  read_messages();
}

void Bootstrap::fail(const Error& error) {
  // An interrupted rank only disconnects. The others then report that it gave up.
  if (error.code() == ErrorCode::interrupted) return;
  const Rank me = launch_info().rank;
  const bool is_refusal = error.code() == ErrorCode::invalid_argument;
  const Error named = !error.ranks().empty()
                          ? error
                          : Error(is_refusal ? error.code() : ErrorCode::peer,
                                  concat(name(me), " failed: ", error.what()), {me});
  for (const auto& [rank, connection] : connections_.all()) send(connection, named, "");
}

void Bootstrap::connect_tree() {
  const Rank me = launch_info().rank;
  std::vector<Rank> neighbours;
  if (me != kCoordinatorRank) neighbours = children_of(me, launch_info().size);
  Listener listener = neighbours.empty() ? Listener() : listen();
  if (parent_of(me) != kCoordinatorRank) neighbours.push_back(parent_of(me));
  const std::string addresses = fetch(parent_of(me), listener.addresses);
  tree_ = connect_to_parent(*this, addresses, std::move(listener.socket), neighbours);
}

void Bootstrap::share_hosts() {
  const std::string text = broadcast(std::string(as_text(wire::encode(host_table_of(peers())))));
  const auto table = wire::decode<HostTable>(bytes_of(text));
  for (const std::size_t host : table.host_of_rank) hosts_.push_back(table.names.at(host));
}

void Bootstrap::read_messages() {
  options_.on_wait();
  // Reading one message at a time leaves what follows the last barrier for the control loop.
  connections_.for_each_readable([this](Rank rank, Connection& connection) {
    const std::optional<std::string> message = connection.read();
    if (connection.has_hung_up()) {
      throw Error(ErrorCode::peer, concat(name(rank), " died or gave up"), {rank});
    }
    if (!message) return;
    auto [error, text] = wire::decode<BootstrapMessage>(bytes_of(*message));
    if (error) throw Error(*error);
    received_[rank].push_back(std::move(text));
  });
}

std::string Bootstrap::receive(Rank rank, Waiter& waiter) {
  std::deque<std::string>& messages = received_[rank];
  for (read_messages(); messages.empty(); read_messages()) {
    if (!waiter.wait()) throw missing(rank);
  }
  std::string text = std::move(messages.front());
  messages.pop_front();
  return text;
}

Waiter Bootstrap::waiter_for_message() {
  // A stuck rank has the most specific error and times out first. Rank 0, which can name it, is
  // next.
  return waiter(launch_info().rank == kCoordinatorRank ? 2s : 4s);
}

void Bootstrap::send(const Connection& connection, const std::optional<Error>& error,
                     std::string text) {
  const wire::Bytes message = wire::encode(BootstrapMessage{error, std::move(text)});
  Waiter waiter(loop_, timeout(), options_.on_wait);
  connection.send(as_text(message), waiter);
  bytes_sent_ += message.size();
}

Error Bootstrap::missing(Rank rank) const {
  return {ErrorCode::peer,
          concat(name(rank), " did not get through init within ", timeout().value_or(0s)),
          {rank}};
}

}  // namespace roundel::net
