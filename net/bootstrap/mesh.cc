#include "net/bootstrap/mesh.h"

#include <optional>
#include <set>
#include <utility>

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

Connections connect_on_host(Bootstrap& bootstrap, std::span<const Rank> local_ranks) {
  const Rank me = bootstrap.launch_info().rank;
  const Rank leader = local_ranks.empty() ? me : local_ranks.front();
  if (leader != me) {
    return connect_to_parent(bootstrap, bootstrap.fetch(leader, ""), {}, local_ranks.first(1));
  }
  const Address address = Address::parse("@roundel-" + random_token());
  File listener = listen_at(address);
  bootstrap.fetch(me, to_text(address));
  return connect_to_parent(bootstrap, "", std::move(listener), local_ranks);
}

}  // namespace

Credentials credentials_of(const Bootstrap& bootstrap) {
  return {.token = bootstrap.launch_info().token,
          .service = concat("init ", bootstrap.generation())};
}

Error connection_error(const Bootstrap& bootstrap, Rank peer, std::string_view attempts) {
  return {ErrorCode::peer,
          concat(bootstrap.name(bootstrap.launch_info().rank), " and ", bootstrap.name(peer),
                 " could not connect within ", bootstrap.timeout().value_or(0s),
                 attempts.empty() ? "" : concat(" (", attempts, ")")),
          {peer}};
}

Connections connect_to_parent(Bootstrap& bootstrap, std::string_view addresses, File listener,
                              std::span<const Rank> neighbours) {
  const Rank me = bootstrap.launch_info().rank;
  Connections connections;
  std::set<Rank> children;
  for (const Rank peer : neighbours) {
    if (peer > me) children.insert(peer);
    if (peer >= me) continue;
    Connector connector(bootstrap.loop(), parse_addresses(split(addresses, ',')),
                        credentials_of(bootstrap).of_rank(peer));
    Waiter waiter = bootstrap.waiter(0s);
    std::optional<Connection> connection = connector.connect(waiter);
    if (!connection) throw connection_error(bootstrap, peer, connector.describe_attempts());
    connections.emplace(peer, *std::move(connection)).first->second.send(to_text(me), waiter);
  }

  Acceptor acceptor(bootstrap.loop(), std::move(listener), credentials_of(bootstrap).of_rank(me),
                    children.size());
  // The connecting side has the more specific error, so it times out first.
  for (Waiter waiter = bootstrap.waiter(1s); !children.empty();) {
    if (!waiter.wait()) throw connection_error(bootstrap, *children.begin(), "");
    for (Acceptor::Client& client : acceptor.accept()) {
      const Rank peer = parse_number<Rank>(client.message).value_or(me);
      if (children.erase(peer) != 0) connections.emplace(peer, std::move(client.connection));
    }
  }
  return connections;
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
