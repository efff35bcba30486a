#include "test/controller/steady_job.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "controller/client.h"
#include "controller/fusion.h"
#include "controller/relay/router.h"
#include "controller/relay/uplink.h"

namespace roundel::simulation {
namespace {

constexpr std::size_t kBurst = 8;

Topology topology_of(const Cluster& cluster) {
  std::vector<std::string> hosts;
  for (const Rank rank : ranks_below(cluster.hosts * cluster.ranks_per_host)) {
    hosts.push_back(to_text(rank / cluster.ranks_per_host));
  }
  return Topology(std::move(hosts));
}

class SteadyJob {
 public:
  explicit SteadyJob(const Cluster& cluster)
      : topology_(topology_of(cluster)),
        sets_(topology_.size()),
        relay_groups_(form_relay_groups(topology_, cluster.has_relays ? 1 : 0)),
        coordinator_(topology_, sets_, {}),
        router_(coordinator_, topology_.size(), relay_groups_) {
    for (const Rank rank : ranks_below(topology_.size())) {
      workers_.push_back({.client = {topology_, sets_, std::nullopt, cluster.has_votes},
                          .uplink = Uplink::create(rank, relay_group_of(rank, relay_groups_),
                                                   Settings().cache_capacity),
                          // As if ranks had made different numbers of calls before.
                          .next_id = 1000 + static_cast<std::uint64_t>(rank % 3)});
    }
  }

  Load step(std::span<const SharedDescriptor> tensors) {
    load_ = {};
    std::vector<Rank> order = ranks_below(topology_.size());
    for (std::size_t first = 0; first < tensors.size(); first += kBurst) {
      std::ranges::shuffle(order, random_);
      for (const Rank rank : order) {
        submit(rank, tensors.subspan(first, std::min(kBurst, tensors.size() - first)));
        while (!letters_.empty()) deliver();
      }
      for (const Rank rank : order) vote(rank);
    }
    for (Worker& each : workers_) {
      std::size_t committed = 0;
      for (const Action& action : each.client.take_actions()) {
        if (const auto* batch = std::get_if<Batch>(&action)) committed += batch->ids.size();
      }
      if (committed != tensors.size()) throw std::logic_error("a tensor is left over");
    }
    return load_;
  }

 private:
  /// Tells the coordinator from the member on its rank.
  static constexpr Rank kHub = -1;

  struct Worker {
    ControllerClient client;
    std::unique_ptr<Uplink> uplink;
    std::uint64_t next_id;
  };

  struct Letter {
    Rank from;
    Rank to;
    wire::Bytes bytes;
  };

  void submit(Rank rank, std::span<const SharedDescriptor> tensors) {
    Worker& worker = workers_[static_cast<std::size_t>(rank)];
    for (const SharedDescriptor& tensor : tensors) {
      worker.client.submit({OperationId{worker.next_id++}, tensor});
    }
    send_messages(rank);
  }

  /// All ranks have submitted the same, so a vote agrees on all of its requests.
  void vote(Rank rank) {
    const Clock::time_point start = Clock::now();
    ControllerClient& client = workers_[static_cast<std::size_t>(rank)].client;
    std::vector<Request> ballot;
    if (!client.begin_vote({kFirstTerm}, ballot)) return;
    client.finish_vote(
        ballot.size(),
        make_voted_batches(ballot, rank, topology_.size(), Settings().fusion_threshold), {});
    if (rank == kCoordinatorRank) load_.time += Clock::now() - start;
    send_messages(rank);
    while (!letters_.empty()) deliver();
  }

  void send_messages(Rank rank) {
    Worker& worker = workers_[static_cast<std::size_t>(rank)];
    for (RankMessage& message : worker.client.take_messages()) {
      worker.uplink->send(std::move(message), {}, sends_);
    }
    post(rank);
  }

  void deliver() {
    const Letter letter = std::move(letters_.front());
    letters_.pop_front();
    if (letter.to == kHub) {
      const Clock::time_point start = Clock::now();
      router_.receive(letter.from, letter.bytes, {}, sends_);
      router_.send(coordinator_.take_messages(), /*with_ages=*/false, sends_);
      load_.time += Clock::now() - start;
    } else {
      Worker& worker = workers_[static_cast<std::size_t>(letter.to)];
      const Rank from = letter.from == kHub ? kCoordinatorRank : letter.from;
      for (CoordinatorMessage& message : worker.uplink->receive(from, letter.bytes, {}, sends_)) {
        worker.client.receive(std::move(message), {});
      }
    }
    post(letter.to);
  }

  void post(Rank from) {
    sends_.deliver([&](Rank to, wire::Bytes bytes) {
      if (from != kHub && to == kCoordinatorRank) to = kHub;
      if (std::min(from, to) == kHub && std::max(from, to) != kCoordinatorRank) {
        ++load_.messages;
        load_.bytes += bytes.size();
      }
      letters_.push_back({from, to, std::move(bytes)});
    });
  }

  Topology topology_;
  SetRegistry sets_;
  std::vector<RelayGroup> relay_groups_;
  Coordinator coordinator_;
  RelayRouter router_;
  std::vector<Worker> workers_;
  SendQueue sends_;
  std::deque<Letter> letters_;
  std::mt19937 random_;
  Load load_;
};

}  // namespace

Load measure_steady_step(const Cluster& cluster, std::span<const std::int64_t> counts) {
  std::vector<SharedDescriptor> tensors;
  for (const std::int64_t count : counts) {
    tensors.push_back(std::make_shared<const Descriptor>(Descriptor{
        .name = concat("gradient.", tensors.size()), .tensors = {{DType::float32, {count}}}}));
  }
  SteadyJob job(cluster);
  job.step(tensors);
  std::vector<Load> loads{job.step(tensors), job.step(tensors), job.step(tensors)};
  std::ranges::sort(loads, {}, &Load::time);
  return loads[1];
}

}  // namespace roundel::simulation
