#include "launcher/job/placement.h"

#include "net/bootstrap/launch_info.h"

namespace roundel::launcher {

Environment::Values place_variables(const Topology& topology, Rank rank) {
  const Placement place = topology.place(rank);
  const Environment::Values unprefixed{{"RANK", to_text(rank)},
                                       {"SIZE", to_text(place.size)},
                                       {"LOCAL_RANK", to_text(place.local_rank)},
                                       {"LOCAL_SIZE", to_text(place.local_size)},
                                       {"CROSS_RANK", to_text(place.cross_rank)},
                                       {"CROSS_SIZE", to_text(place.cross_size)},
                                       {"HOSTNAME", topology.host(rank)}};
  Environment::Values values;
  for (const auto& [name, value] : unprefixed) {
    values.emplace("ROUNDEL_" + name, value);
    values.emplace("HOROVOD_" + name, value);
  }
  return values;
}

Environment::Values torch_variables(const Topology& topology, Rank rank, const net::Endpoint& store,
                                    const Environment::Values& inherited) {
  const Placement place = topology.place(rank);
  // Every host has a local rank 0, so the cross rank of that one numbers the hosts.
  const Rank host_index = topology.place(rank - place.local_rank).cross_rank;
  Environment::Values values{{"RANK", to_text(rank)},
                             {"WORLD_SIZE", to_text(place.size)},
                             {"LOCAL_RANK", to_text(place.local_rank)},
                             {"LOCAL_WORLD_SIZE", to_text(place.local_size)},
                             {"GROUP_RANK", to_text(host_index)},
                             {"MASTER_ADDR", store.host},
                             {"MASTER_PORT", to_text(store.port)}};
  // Under an enclosing roundelrun, the inherited values describe that job and must be replaced.
  if (inherited.contains(std::string(net::kAgentVariable))) return values;
  std::erase_if(values, [&](const auto& entry) { return inherited.contains(entry.first); });
  return values;
}

}  // namespace roundel::launcher
