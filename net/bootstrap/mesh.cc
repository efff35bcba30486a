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

/// `lists` has each rank's addresses. This rank connects to lower `peers` and accepts higher ones.
Connections connect(Bootstrap& bootstrap, File listener, std::span<const Rank> peers,
                    const std::vector<std::string>& lists) {
  const Rank me = bootstrap.launch_info().rank;
  std::map<Rank, Connector> connectors;
  std::set<Rank> awaited;
  for (const Rank peer : peers) {
    if (peer > me) awaited.insert(peer);
    if (peer >= me) continue;
    const auto candidates = parse_addresses(split(lists.at(static_cast<std::size_t>(peer)), ','));
    connectors.try_emplace(peer, bootstrap.loop(), candidates, credentials_of(bootstrap, peer));
  }

  Acceptor acceptor(bootstrap.loop(), std::move(listener), credentials_of(bootstrap, me),
                    awaited.size());
  // The connecting side has the more specific error, so it times out first.
  Waiter waiter = bootstrap.waiter(connectors.empty() ? 1s : 0s);
  Connections connections;
  do {
    for (auto& [peer, connector] : connectors) {
      if (std::optional<Connection> connection = connector.advance()) {
        connections.emplace(peer, std::move(*connection)).first->second.send(to_text(me), waiter);
      }
    }
    std::erase_if(connectors, [&](const auto& each) { return connections.contains(each.first); });
    for (Acceptor::Client& client : acceptor.accept()) {
      const Rank peer = parse_number<Rank>(client.message).value_or(me);
      if (awaited.erase(peer) != 0) connections.emplace(peer, std::move(client.connection));
    }
    if (connectors.empty() && awaited.empty()) return connections;
  } while (waiter.wait());

  const Rank peer = connectors.empty() ? *awaited.begin() : connectors.begin()->first;
  const std::string attempts =
      connectors.empty() ? "" : concat(" (", connectors.at(peer).describe_attempts(), ")");
  throw Error(ErrorCode::peer,
              concat(bootstrap.name(me), " and ", bootstrap.name(peer),
                     " could not connect within ", bootstrap.timeout().value_or(0s), attempts),
              {peer});
}

Connections connect_on_host(Bootstrap& bootstrap, std::span<const Rank> local_ranks) {
  if (local_ranks.empty() || bootstrap.launch_info().rank != local_ranks.front()) {
    return connect(bootstrap, {}, local_ranks.first(local_ranks.empty() ? 0 : 1),
                   bootstrap.allgather(""));
  }
  const Address address = Address::parse("@roundel-" + random_token());
  File listener = listen_at(address);
  return connect(bootstrap, std::move(listener), local_ranks,
                 bootstrap.allgather(to_text(address)));
}

}  // namespace

std::vector<Link> connect_all(Bootstrap& bootstrap, std::span<const std::string> interfaces) {
  const std::vector<PeerInfo>& ranks = bootstrap.ranks();
  const bool is_one_machine =
      std::ranges::count(ranks, ranks.front().machine, &PeerInfo::machine) == std::ssize(ranks);
  File listener = listen_at(is_one_machine ? Address::parse("127.0.0.1:0") : any_address(0));
  const Address own = Address::of(listener);
  std::vector<std::string> endpoints{to_text(own)};
  if (!is_one_machine) endpoints = bootstrap.working_first(local_endpoints(interfaces, own.port()));
  const std::vector<std::string> addresses = bootstrap.allgather(join(endpoints, ","));

  const std::vector<Rank> everyone = ranks_below(bootstrap.launch_info().size);
  return to_links(connect(bootstrap, std::move(listener), everyone, addresses));
}

std::vector<Link> connect_to_leader(Bootstrap& bootstrap, std::span<const Rank> local_ranks) {
  return to_links(connect_on_host(bootstrap, local_ranks));
}

File share_file_on_host(Bootstrap& bootstrap, std::span<const Rank> local_ranks, File file) {
  const Rank owner = local_ranks.front();
  Connections connections = connect_on_host(bootstrap, local_ranks);
  if (bootstrap.launch_info().rank == owner) {
    Waiter waiter = bootstrap.waiter(0s);
    for (const auto& [peer, connection] : connections) connection.send("", waiter, file);
    return file;
  }

  Connection& connection = connections.at(owner);
  Waiter waiter = bootstrap.waiter(2s);
  do {
    // If the owner has hung up, `Bootstrap::check` reports why.
    if (connection.read()) return connection.take_attachment();
  } while (waiter.wait());
  throw Error(ErrorCode::peer, concat(bootstrap.name(owner), " did not share its memory"), {owner});
}

}  // namespace roundel::net
