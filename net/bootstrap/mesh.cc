#include "net/bootstrap/mesh.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "net/authentication.h"
#include "net/machine.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

Credentials credentials_of(const Bootstrap& bootstrap, Rank listener) {
  return {.token = bootstrap.launch_info().token, .service = concat("rank ", listener)};
}

/// `addresses` gives each rank's listener. This rank connects to lower `peers` and accepts higher
/// ones.
std::map<Rank, Connection> connect(Bootstrap& bootstrap, File listener, std::span<const Rank> peers,
                                   const std::vector<std::string>& addresses) {
  const Rank me = bootstrap.launch_info().rank;
  std::map<Rank, Connector> connectors;
  std::set<Rank> awaited;
  for (const Rank peer : peers) {
    if (peer > me) awaited.insert(peer);
    if (peer >= me) continue;
    const auto candidates =
        parse_addresses(split(addresses.at(static_cast<std::size_t>(peer)), ','));
    connectors.try_emplace(peer, bootstrap.loop(), candidates, credentials_of(bootstrap, peer));
  }

  Acceptor acceptor(bootstrap.loop(), std::move(listener), credentials_of(bootstrap, me),
                    awaited.size());
  // The connecting side has the more specific error, so it times out first.
  Waiter waiter(bootstrap.loop(), extended(bootstrap.timeout(), connectors.empty() ? 1s : 0s),
                [&] { bootstrap.check(); });
  std::map<Rank, Connection> connections;
  do {
    for (auto& [peer, connector] : connectors) {
      if (std::optional<Connection> connection = connector.advance()) {
        connections.emplace(peer, std::move(*connection)).first->second.send(to_text(me), waiter);
      }
    }
    std::erase_if(connectors,
                  [&](const auto& connector) { return connections.contains(connector.first); });
    for (Acceptor::Client& client : acceptor.accept()) {
      const Rank peer = parse_number<Rank>(client.message).value_or(me);
      if (awaited.erase(peer) != 0) connections.emplace(peer, std::move(client.connection));
    }
    if (connectors.empty() && awaited.empty()) return connections;
  } while (waiter.wait());

  const Rank peer = connectors.empty() ? *awaited.begin() : connectors.begin()->first;
  throw Error(
      ErrorCode::peer,
      concat(bootstrap.name(me), " and ", bootstrap.name(peer), " could not connect within ",
             bootstrap.timeout().value_or(0s),
             connectors.empty() ? "" : concat(" (", connectors.at(peer).describe_attempts(), ")")),
      {peer});
}

/// Addresses that the bootstrap's connections already use come first.
std::string own_addresses(const Bootstrap& bootstrap, std::span<const std::string> interfaces,
                          std::uint16_t port) {
  std::set<std::string> working;
  for (const Address& address : bootstrap.local_addresses()) working.insert(address.host());
  std::vector<Address> addresses;
  for (const Address& address : reachable_addresses(interfaces)) {
    const auto place = working.contains(address.host()) ? addresses.begin() : addresses.end();
    addresses.insert(place, address.with_port(port));
  }
  return join(addresses, ",");
}

std::map<Rank, Connection> connect_on_host(Bootstrap& bootstrap,
                                           std::span<const Rank> local_ranks) {
  if (local_ranks.empty() || bootstrap.launch_info().rank != local_ranks.front()) {
    return connect(bootstrap, {}, local_ranks.first(local_ranks.empty() ? 0 : 1),
                   bootstrap.allgather(""));
  }
  const Address address = Address::parse("@roundel-" + random_token());
  File listener = listen_at(address);
  return connect(bootstrap, std::move(listener), local_ranks,
                 bootstrap.allgather(to_text(address)));
}

std::vector<Link> to_links(std::map<Rank, Connection> connections) {
  std::vector<Link> links;
  links.reserve(connections.size());
  for (auto& [peer, connection] : connections) links.push_back({peer, connection.take_socket()});
  return links;
}

}  // namespace

std::vector<Link> connect_all(Bootstrap& bootstrap, std::span<const std::string> interfaces) {
  const std::vector<PeerInfo>& ranks = bootstrap.ranks();
  const bool is_one_machine =
      std::ranges::count(ranks, ranks.front().machine, &PeerInfo::machine) == std::ssize(ranks);
  File listener = listen_at(is_one_machine ? Address::parse("127.0.0.1:0") : any_address(0));
  const Address own = Address::of(listener);
  const std::vector<std::string> addresses = bootstrap.allgather(
      is_one_machine ? to_text(own) : own_addresses(bootstrap, interfaces, own.port()));

  const std::vector<Rank> everyone = ranks_below(bootstrap.launch_info().size);
  return to_links(connect(bootstrap, std::move(listener), everyone, addresses));
}

std::vector<Link> connect_to_leader(Bootstrap& bootstrap, std::span<const Rank> local_ranks) {
  return to_links(connect_on_host(bootstrap, local_ranks));
}

File share_file_on_host(Bootstrap& bootstrap, std::span<const Rank> local_ranks, File file) {
  const Rank owner = local_ranks.front();
  std::map<Rank, Connection> connections = connect_on_host(bootstrap, local_ranks);
  if (bootstrap.launch_info().rank == owner) {
    Waiter waiter(bootstrap.loop(), bootstrap.timeout(), [&] { bootstrap.check(); });
    for (const auto& [peer, connection] : connections) connection.send("", waiter, file);
    return file;
  }

  Connection& connection = connections.at(owner);
  Waiter waiter(bootstrap.loop(), extended(bootstrap.timeout(), 2s), [&] { bootstrap.check(); });
  do {
    // If the owner has hung up, `Bootstrap::check` reports why.
    if (connection.read()) return connection.take_attachment();
  } while (waiter.wait());
  throw Error(ErrorCode::peer, concat(bootstrap.name(owner), " did not share its memory"), {owner});
}

}  // namespace roundel::net
