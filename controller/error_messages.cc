#include "controller/error_messages.h"

#include <algorithm>
#include <map>
#include <vector>

namespace roundel::errors {

Error died(const Topology& topology, Rank rank, std::string_view reason) {
  return {
      ErrorCode::peer,
      concat(topology.name(rank), " died: ", reason, ". Its own output or exit status tells why"),
      {rank}};
}

Error froze(const Topology& topology, Rank rank, Duration silence) {
  return {ErrorCode::peer,
          concat(topology.name(rank), " froze: it has sent no heartbeat for ", silence,
                 ". To stop a rank in a debugger, set ROUNDEL_PEER_TIMEOUT=0"),
          {rank}};
}

Error link_lost(const Topology& topology, Rank from, Rank peer, std::string_view symptom) {
  return {ErrorCode::peer,
          concat(topology.name(from), " lost its link to ", topology.name(peer), ": ", symptom,
                 ". Check the network between their hosts"),
          {std::min(from, peer), std::max(from, peer)}};
}

Error left(const Topology& topology, Rank rank) {
  return {ErrorCode::peer,
          concat(topology.name(rank),
                 " left the job: it shut down or reached the end of its program. Unless its output "
                 "shows an error, it makes fewer collective calls than the others"),
          {rank}};
}

Error left_group(const Topology& topology, Rank rank) {
  return {ErrorCode::peer, concat(topology.name(rank), " has destroyed its group"), {rank}};
}

Error shut_down() {
  return {ErrorCode::not_initialized, "Roundel was shut down on this rank"};
}

Error cancelled(const Topology& topology, const Entry& entry, Rank by, std::string_view reason) {
  std::vector<Rank> missing = entry.missing();
  return {ErrorCode::timeout,
          concat(topology.name(missing), " had not called it when ", topology.name(by),
                 " gave up: ", reason),
          missing};
}

Error stalled(const Topology& topology, const Entry& entry, Duration deadline) {
  std::vector<Rank> missing = entry.missing();
  return {ErrorCode::timeout,
          concat(topology.name(missing), " did not call it within ", deadline,
                 ". If that is to be expected, raise ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS"),
          missing};
}

std::string missing_calls(const Topology& topology, std::span<const Entry* const> entries) {
  std::map<std::vector<Rank>, std::vector<std::string>> labels_by_missing;
  for (const Entry* entry : entries) {
    labels_by_missing[entry->missing()].push_back(entry->descriptor()->label());
  }
  std::vector<std::string> descriptions;
  for (const auto& [missing, labels] : labels_by_missing) {
    descriptions.push_back(concat(topology.name(missing), missing.size() == 1 ? " has" : " have",
                                  " not called ", first_few(labels)));
  }
  return join(descriptions, "; ");
}

}  // namespace roundel::errors
