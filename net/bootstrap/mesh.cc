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

Credentials credentials_of(const Meeting& meeting, Rank listener) {
  return {.token = meeting.invitation().token, .door = concat("rank ", listener)};
}

/// `addresses` says where each rank listens. This one calls the `peers` below it, and is called by
/// those above.
std::map<Rank, Line> connect(Meeting& meeting, File listener, std::span<const Rank> peers,
                             const std::vector<std::string>& addresses) {
  const Rank me = meeting.invitation().rank;
  std::map<Rank, Caller> callers;
  std::set<Rank> awaited;
  for (const Rank peer : peers) {
    if (peer > me) awaited.insert(peer);
    if (peer >= me) continue;
    const auto candidates =
        parse_addresses(split(addresses.at(static_cast<std::size_t>(peer)), ','));
    callers.try_emplace(peer, candidates, credentials_of(meeting, peer));
  }

  Doorman doorman(std::move(listener), credentials_of(meeting, me), awaited.size());
  // A caller knows more about a failure than the rank that waits for it.
  Patience patience(extended(meeting.timeout(), callers.empty() ? 1s : 0s),
                    [&] { meeting.check(); });
  std::map<Rank, Line> lines;
  do {
    for (auto& [peer, caller] : callers) {
      if (std::optional<Line> line = caller.advance()) {
        lines.emplace(peer, std::move(*line)).first->second.send(to_text(me), patience);
      }
    }
    std::erase_if(callers, [&](const auto& caller) { return lines.contains(caller.first); });
    for (Doorman::Guest& guest : doorman.admit()) {
      const Rank peer = parse_number<Rank>(guest.message).value_or(me);
      if (awaited.erase(peer) != 0) lines.emplace(peer, std::move(guest.line));
    }
    if (callers.empty() && awaited.empty()) return lines;
    for (const auto& [peer, caller] : callers) caller.watch(patience);
    doorman.watch(patience);
  } while (patience.wait());

  const Rank peer = callers.empty() ? *awaited.begin() : callers.begin()->first;
  throw Error(ErrorCode::peer,
              concat(meeting.name(me), " and ", meeting.name(peer), " could not connect within ",
                     meeting.timeout().value_or(0s),
                     callers.empty() ? "" : concat(" (", callers.at(peer).account(), ")")),
              {peer});
}

/// Those that have worked so far come first.
std::string own_addresses(const Meeting& meeting, std::span<const std::string> interfaces,
                          std::uint16_t port) {
  std::set<std::string> proven;
  for (const Address& address : meeting.proven_addresses()) proven.insert(address.host());
  std::vector<Address> addresses;
  for (const Address& address : reachable_addresses(interfaces)) {
    const auto place = proven.contains(address.host()) ? addresses.begin() : addresses.end();
    addresses.insert(place, address.with_port(port));
  }
  return join(addresses, ",");
}

std::map<Rank, Line> connect_on_host(Meeting& meeting, std::span<const Rank> neighbours) {
  if (neighbours.empty() || meeting.invitation().rank != neighbours.front()) {
    return connect(meeting, {}, neighbours.first(neighbours.empty() ? 0 : 1), meeting.pool(""));
  }
  const Address address = Address::parse("@roundel-" + random_token());
  File listener = listen_at(address);
  return connect(meeting, std::move(listener), neighbours, meeting.pool(to_text(address)));
}

std::vector<Link> to_links(std::map<Rank, Line> lines) {
  std::vector<Link> links;
  links.reserve(lines.size());
  for (auto& [peer, line] : lines) links.push_back({peer, line.take_socket()});
  return links;
}

}  // namespace

std::vector<Link> connect_all(Meeting& meeting, std::span<const std::string> interfaces) {
  const std::vector<Introduction>& ranks = meeting.ranks();
  const bool is_one_machine =
      std::ranges::count(ranks, ranks.front().machine, &Introduction::machine) == std::ssize(ranks);
  File listener = listen_at(is_one_machine ? Address::parse("127.0.0.1:0") : any_address(0));
  const Address own = Address::of(listener);
  const std::vector<std::string> addresses =
      meeting.pool(is_one_machine ? to_text(own) : own_addresses(meeting, interfaces, own.port()));

  const std::vector<Rank> everyone = ranks_below(meeting.invitation().size);
  return to_links(connect(meeting, std::move(listener), everyone, addresses));
}

std::vector<Link> connect_to_first(Meeting& meeting, std::span<const Rank> neighbours) {
  return to_links(connect_on_host(meeting, neighbours));
}

File share_with_neighbours(Meeting& meeting, std::span<const Rank> neighbours, File file) {
  const Rank owner = neighbours.front();
  std::map<Rank, Line> lines = connect_on_host(meeting, neighbours);
  if (meeting.invitation().rank == owner) {
    Patience patience(meeting.timeout(), [&] { meeting.check(); });
    for (const auto& [peer, line] : lines) line.send("", patience, file);
    return file;
  }

  Line& line = lines.at(owner);
  Patience patience(extended(meeting.timeout(), 2s), [&] { meeting.check(); });
  do {
    if (line.read()) return line.take_attachment();
    // If it has hung up, the meeting will hear why.
    if (!line.has_hung_up()) patience.watch(line.socket());
  } while (patience.wait());
  throw Error(ErrorCode::peer, concat(meeting.name(owner), " did not share its memory"), {owner});
}

}  // namespace roundel::net
