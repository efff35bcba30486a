#include "net/bootstrap/bootstrap.h"

#include <poll.h>

#include <utility>

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

/// One step of an allgather, or the error that ends the bootstrap.
struct BootstrapMessage {
  std::optional<Error> error;
  std::vector<std::string> texts;
  static auto fields(auto& self) { return std::tie(self.error, self.texts); }
};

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
      result_(rendezvous(loop_, options_)) {}

std::string Bootstrap::name(Rank rank) const {
  return concat("rank ", rank, " (", ranks().at(static_cast<std::size_t>(rank)).host, ")");
}

std::vector<std::string> Bootstrap::working_first(std::vector<std::string> endpoints) const {
  for (const auto& [rank, connection] : result_.connections) {
    endpoints = preferring(connection.local_address().host(), std::move(endpoints));
  }
  return endpoints;
}

std::vector<std::string> Bootstrap::allgather(const std::string& own) {
  if (launch_info().rank != kCoordinatorRank) {
    send_all(std::nullopt, {own});
    receive_all();
    return std::exchange(received_, {}).at(kCoordinatorRank);
  }
  receive_all();
  std::vector<std::string> all{own};
  for (const auto& [rank, texts] : std::exchange(received_, {})) all.push_back(texts.at(0));
  send_all(std::nullopt, all);
  return all;
}

void Bootstrap::check() {
  options_.on_wait();
  for (auto& [rank, connection] : result_.connections) receive(rank, connection);
}

void Bootstrap::fail(const Error& error) {
  // An interrupted rank only disconnects. The others then report that it gave up.
  if (error.code() == ErrorCode::interrupted) return;
  if (!error.ranks().empty()) return send_all(error, {});
  const Rank me = launch_info().rank;
  const bool is_refusal = error.code() == ErrorCode::invalid_argument;
  send_all(Error(is_refusal ? error.code() : ErrorCode::peer,
                 concat(name(me), " failed: ", error.what()), {me}),
           {});
}

std::vector<Link> Bootstrap::finish() {
  allgather("");
  return to_links(std::move(result_.connections));
}

void Bootstrap::receive(Rank rank, Connection& connection) {
  const std::optional<std::string> message = connection.read();
  if (connection.has_hung_up()) {
    throw Error(ErrorCode::peer, concat(name(rank), " died or gave up"), {rank});
  }
  if (!message) return;
  auto [error, texts] = wire::decode<BootstrapMessage>(bytes_of(*message));
  if (error) throw Error(*error);
  received_[rank] = std::move(texts);
}

void Bootstrap::receive_all() {
  // A stuck rank has the most specific error and times out first. Rank 0, which can name it, is
  // next.
  const Duration extra = launch_info().rank == kCoordinatorRank ? 2s : 4s;
  Waiter waiter(loop_, extended(timeout(), extra));
  for (check(); received_.size() < result_.connections.size(); check()) {
    if (waiter.wait()) continue;
    for (const auto& [rank, connection] : result_.connections) {
      if (received_.contains(rank)) continue;
      throw Error(ErrorCode::peer,
                  concat(name(rank), " did not get through init within ", timeout().value_or(0s)),
                  {rank});
    }
  }
}

void Bootstrap::send_all(const std::optional<Error>& error, const std::vector<std::string>& texts) {
  const wire::Bytes message = wire::encode(BootstrapMessage{error, texts});
  Waiter waiter(loop_, timeout(), options_.on_wait);
  for (const auto& [rank, connection] : result_.connections) {
    connection.send(as_text(message), waiter);
  }
}

}  // namespace roundel::net
