#include "test/controller/simulator.h"

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <set>

#include "base/overloaded.h"
#include "controller/client.h"
#include "controller/coordinator.h"
#include "controller/fusion.h"
#include "test/controller/network.h"
#include "test/controller/schedule.h"
#include "test/controller/simulated_gpu.h"

namespace roundel::simulation {
namespace {

using Verb = Step::Verb;
constexpr std::size_t kReset = ~std::size_t{0};
/// The number that the batches of a voted burst get here.
constexpr std::uint64_t kVoted = ~std::uint64_t{0};
/// Shorter than any deadline.
constexpr Duration kMaxDelay = std::chrono::seconds(2);
constexpr Duration kMaxJobTime = std::chrono::seconds(100);

template <typename... Words>
void require(bool holds, const Words&... words) {
  if (!holds) throw std::logic_error(concat(words...));
}

/// A vote in progress, which occupies the executor.
struct OpenVote {
  VoteId id;
  std::vector<Request> requests;
  /// Whether the vote is on one blocking call, which is not submitted and blocks the program.
  bool is_call = false;
  bool is_cast = false;
  bool is_agreed = false;
};

/// What the ranks' transports know about one vote.
struct Ballots {
  std::map<Rank, std::vector<Descriptor>> by_rank;
  std::set<std::string> withdrawn_hosts;
  /// How many requests were agreed, for the first rank that ended the vote.
  std::optional<std::size_t> result;
};

struct Node {
  Rank rank;
  ControllerClient client;
  /// False once it has crashed, frozen or shut down.
  bool runs = true;
  bool is_leaving = false;
  /// Its program waits until the others can do nothing more.
  bool is_late = false;
  std::size_t next_step = 0;

  /// Operation id i stands for operation `submitted[i]` of the schedule.
  std::vector<std::size_t> submitted;
  std::set<OperationId> open;
  std::optional<OperationId> reported_blocked;
  /// Set once its reset has ended in anything but the abort.
  std::optional<bool> reset_succeeded;
  bool failed_to_add_set = false;
  std::deque<Action> actions;
  std::optional<std::uint64_t> last_batch;
  std::optional<Error> interruption;
  std::unique_ptr<OpenVote> vote;
  SimulatedGpu gpu;
  /// By the operation that created each. An abort ends them.
  std::map<std::size_t, PlanId> plans;

  [[nodiscard]] std::size_t operation(OperationId id) const {
    return submitted.at(static_cast<std::size_t>(id));
  }
  [[nodiscard]] const Batch* batch() const {
    return vote || actions.empty() ? nullptr : std::get_if<Batch>(&actions.front());
  }
};

class Simulator {
 public:
  Simulator(std::uint64_t seed, const Bug& bug, Result& result)
      : random_(seed),
        schedule_(random_),
        topology_(schedule_.hosts),
        coordinator_(topology_, schedule_.initial_sets, schedule_.settings),
        network_(topology_, coordinator_, schedule_.settings.cache_capacity, random_),
        bug_(bug),
        result_(result) {
    result_.ranks = schedule_.ranks;
    members_[kVoted] = ranks_below(schedule_.ranks);
    for (Rank rank = 0; rank < schedule_.ranks; ++rank) {
      nodes_.push_back({.rank = rank,
                        .client = {topology_, schedule_.initial_sets,
                                   schedule_.settings.peer_timeout, schedule_.has_votes}});
    }
  }

  void run() {
    while (std::ranges::any_of(nodes_, &Node::runs)) {
      // Time passes only when nothing else can happen, so no deadline is missed by bad luck.
      if (!try_random_events() && !try_every_event() && !end_a_delay()) tick();
      require(now_ < kMaxJobTime, "the job is stuck");
    }
  }

 private:
  static constexpr int kEventKinds = 10;

  bool try_random_events() {
    for (int attempt = 0; attempt < 50; ++attempt) {
      if (try_event(nodes_[random_.below(nodes_.size())], random_.below(kEventKinds))) return true;
    }
    return false;
  }

  bool try_every_event() {
    bool happened = false;
    for (Node& node : nodes_) {
      for (int kind = 0; kind < kEventKinds; ++kind) happened |= try_event(node, kind);
    }
    return happened;
  }

  bool try_event(Node& node, int kind) {
    const std::optional<Rank> relay = network_.relay_of(node.rank);
    switch (kind) {
      case 0: return node.runs && step_program(node);
      case 1: return node.runs && send_to_coordinator(node);
      case 2: return nodes_[0].runs && network_.deliver_to_coordinator(node.rank, now_);
      case 3: return nodes_[0].runs && send_from_coordinator();
      case 4: return deliver(&Network::deliver_from_coordinator, node.rank, node);
      case 5: return node.runs && node.vote && follow_vote(node);
      case 6: return relay && deliver(&Network::deliver_to_relay, node.rank, this->node(*relay));
      case 7: return relay && deliver(&Network::deliver_from_relay, node.rank, node);
      case 8: return node.runs && step_gpu(node);
      default: return node.runs && execute(node);
    }
  }

  bool end_a_delay() {
    // Now and then, ranks are late for long enough that a vote is recalled.
    if (is_someone_voting() && now_ < kMaxDelay && random_.one_in(3)) return false;
    return random_.one_in(2) ? release_held() || wake_up() : wake_up() || release_held();
  }

  [[nodiscard]] bool is_someone_voting() const {
    return std::ranges::any_of(nodes_, [](const Node& node) { return node.vote != nullptr; });
  }

  bool wake_up() {
    bool woke = false;
    for (Node& node : nodes_) woke |= std::exchange(node.is_late, false);
    return woke;
  }

  void tick() {
    now_ += std::chrono::seconds(1);
    for (Node& node : nodes_) {
      if (!node.runs) continue;
      report_gpu(node);
      node.client.tick(now_);
      take_actions(node);
      const auto is_pending = [&](OperationId id) { return node.client.is_pending(id); };
      const auto awaited = std::ranges::find_if(node.open, is_pending);
      if (awaited == node.open.end() || node.reported_blocked == *awaited) continue;
      node.client.blocked(*awaited);
      node.reported_blocked = *awaited;
    }
    if (nodes_[0].runs) coordinator_.tick(now_);
  }

  // The program.

  [[nodiscard]] Step next_step(const Node& node) const {
    return schedule_.programs[static_cast<std::size_t>(node.rank)].at(node.next_step);
  }

  bool step_program(Node& node) {
    if ((node.vote && node.vote->is_call) || node.is_late) return false;
    if (node.is_leaving) return exit_if_finished(node);
    const Step step = next_step(node);
    switch (step.verb) {
      case Verb::submit: submit(node, step.operation); break;
      case Verb::cancel:
        for (const OperationId id : node.open) {
          if (node.operation(id) == step.operation) node.client.cancel(id, "timeout");
        }
        break;
      case Verb::launch: launch(node, step.operation); break;
      case Verb::verify_plans:
        if (!node.gpu.is_idle()) return false;
        if (!bug_.skips_launch_report) report_gpu(node);
        break;
      case Verb::wait_for_all:
        if (!node.open.empty()) return false;
        break;
      case Verb::reset:
        if (!node.open.empty()) return false;
        if (node.reset_succeeded) break;
        submit(node, kReset);
        return true;
      case Verb::abort: node.client.abort({ErrorCode::aborted, "abort"}); break;
      case Verb::crash: end_process(node); break;
      case Verb::freeze: node.runs = false; break;
      case Verb::leave:
        if (node.rank == kCoordinatorRank && random_.one_in(2)) coordinator_.outlive_own_rank();
        node.client.leave();
        node.is_leaving = true;
    }
    ++node.next_step;
    node.is_late = schedule_.has_votes && random_.one_in(8);
    take_actions(node);
    return true;
  }

  /// Whether the rank's next submission is a blocking call. That is rare if another submission
  /// follows.
  bool is_blocking(const Node& node) {
    const auto& program = schedule_.programs[static_cast<std::size_t>(node.rank)];
    return (program.at(node.next_step + 1).verb == Verb::submit) == random_.one_in(8);
  }

  void submit(Node& node, std::size_t operation) {
    Descriptor descriptor{.kind = Kind::reset};
    if (operation != kReset) {
      const Planned& planned = schedule_.operations[operation];
      descriptor = *planned.descriptor;
      // A program cannot name a set that it has failed to add.
      if (node.failed_to_add_set && !node.client.sets().find(descriptor.set)) return;
      if (planned.mismatching_rank == node.rank) descriptor.tensors.front().dtype = DType::int32;
    }
    const Request request{OperationId{node.submitted.size()},
                          std::make_shared<const Descriptor>(descriptor)};
    // A barrier that checks CUDA plans needs the coordinator. So does a call with a short timeout.
    const bool may_vote = node.plans.empty() && may_be_voted_on(descriptor) && !random_.one_in(30);
    const bool is_idle = bug_.votes_while_busy || (node.open.empty() && node.actions.empty());
    const std::optional<VoteId> vote = may_vote && is_idle && !node.vote && is_blocking(node)
                                           ? node.client.begin_vote_on_call()
                                           : std::nullopt;
    node.submitted.push_back(operation);
    node.open.insert(request.id);
    if (!vote) return submit(node, request, may_vote);
    node.vote = std::make_unique<OpenVote>(OpenVote{*vote, {request}, /*is_call=*/true});
  }

  void submit(Node& node, const Request& request, bool may_vote) {
    try {
      node.client.submit(request, may_vote);
    } catch (const Error& error) {
      complete(node, request.id, &error);
    }
  }

  // The votes, as `BallotExchange` runs them.

  static void begin_vote(Node& node, Vote action) {
    std::vector<Request> requests;
    if (const std::optional<VoteId> id = node.client.begin_vote(action, requests)) {
      node.vote = std::make_unique<OpenVote>(OpenVote{*id, std::move(requests)});
    }
  }

  bool follow_vote(Node& node) {
    OpenVote& vote = *node.vote;
    if (vote.is_agreed) return transfer_voted(node);
    Ballots& ballots = ballots_[{vote.id.term, vote.id.index}];
    const std::string& host = topology_.host(node.rank);
    // On the network, a ballot would meet the data that other ranks send for that batch.
    const auto is_batch = [](const Action& each) { return std::holds_alternative<Batch>(each); };
    require(std::ranges::none_of(node.actions, is_batch), "a rank votes ahead of a queued batch");
    if (ballots.withdrawn_hosts.contains(host)) return end_vote(node, ballots, 0);
    if (!std::exchange(vote.is_cast, true)) {
      for (const Request& request : vote.requests) {
        Descriptor& digest = ballots.by_rank[node.rank].emplace_back(*request.descriptor);
        if (bug_.digest_lacks_dtype && !digest.tensors.empty()) digest.tensors.front().dtype = {};
      }
      return true;
    }

    const bool is_complete = ballots.by_rank.size() == nodes_.size();
    if (is_complete && random_.one_in(2)) return end_vote(node, ballots, common_start(ballots));
    if (node.interruption) return end_vote(node, ballots, 0);
    const VoteAdvice advice = node.client.vote_advice();
    if (advice == VoteAdvice::give_up) return end_vote(node, ballots, 0);
    const auto is_missing_here = [&](const Node& other) {
      return topology_.host(other.rank) == host && !ballots.by_rank.contains(other.rank);
    };
    if (advice == VoteAdvice::end_if_possible) {
      if (bug_.takes_ballot_back) return end_vote(node, ballots, 0);
      if (std::ranges::any_of(nodes_, is_missing_here)) {
        return ballots.withdrawn_hosts.insert(host).second;
      }
    }
    return is_complete && end_vote(node, ballots, common_start(ballots));
  }

  static std::size_t common_start(const Ballots& ballots) {
    std::span<const Descriptor> common = ballots.by_rank.begin()->second;
    for (const auto& [rank, ballot] : ballots.by_rank) {
      common = {common.begin(), std::ranges::mismatch(common, ballot).in1};
    }
    return common.size();
  }

  bool end_vote(Node& node, Ballots& ballots, std::size_t agreed) {
    if (!node.interruption) {
      require(ballots.result.value_or(agreed) == agreed, "ranks ended a vote differently");
      ballots.result = agreed;
    }
    if (node.vote->is_call && agreed != 0) {
      node.vote->is_agreed = true;
      node.client.finish_vote(agreed, {}, {});
    } else {
      const std::unique_ptr<OpenVote> vote = std::move(node.vote);
      std::vector<Batch> batches =
          make_voted_batches(std::span(vote->requests).first(agreed), node.rank, schedule_.ranks,
                             schedule_.settings.fusion_threshold);
      for (Batch& batch : batches) batch.number = kVoted;
      node.client.finish_vote(agreed, std::move(batches), {});
      if (vote->is_call) submit(node, vote->requests.front(), /*may_vote=*/true);
    }
    result_.voted += node.rank == 0 && agreed > 0 ? 1 : 0;
    result_.voted_bursts += node.rank == 0 && agreed > 1 ? 1 : 0;
    take_actions(node);
    return true;
  }

  /// A call that has won its vote runs like a batch at the front of the queue.
  static bool transfer_voted(Node& node) {
    const std::vector ids{std::exchange(node.vote, nullptr)->requests.front().id};
    node.actions.push_front(node.interruption ? Action(Fail{ids, *node.interruption})
                                              : Action(Batch{.number = kVoted, .ids = ids}));
    return true;
  }

  bool exit_if_finished(Node& node) {
    if (!node.client.finished() || node.vote || !node.actions.empty()) return false;
    if (send_to_coordinator(node)) return true;
    if (node.rank == 0 && (send_from_coordinator() || !coordinator_.finished())) return false;
    require(node.open.empty(), "rank ", node.rank, " shut down with operations open");
    require(!node.client.halted() || schedule_.can_halt, "the job has halted for no reason");
    end_process(node);
    return true;
  }

  void end_process(Node& node) {
    node.runs = false;
    network_.hang_up(node.rank);
  }

  // The GPUs.

  static void launch(Node& node, std::size_t creation) {
    if (node.client.accepts_requests() && node.plans.contains(creation)) {
      node.gpu.queued.push_back(node.plans.at(creation));
    }
  }

  /// As in NCCL, a launch finishes once every rank has started one, whichever plan that is.
  bool step_gpu(Node& node) {
    SimulatedGpu& gpu = node.gpu;
    const auto has_started = [&](const Node& each) { return each.gpu.log.size() > gpu.finished; };
    const bool finishes = gpu.is_running() && std::ranges::all_of(nodes_, has_started);
    if (!finishes && !gpu.start_next()) return false;
    gpu.finished += finishes ? 1 : 0;
    if (!node.vote && random_.one_in(8)) report_gpu(node);
    return true;
  }

  void report_gpu(Node& node) const {
    SimulatedGpu& gpu = node.gpu;
    auto progress =
        gpu.take_progress(bug_.hides_unfinished_launches ? gpu.finished : gpu.log.size());
    if (progress) node.client.report(std::move(*progress));
  }

  // The links.

  bool send_to_coordinator(Node& node) {
    std::vector<RankMessage> messages = node.client.take_messages();
    if (messages.empty()) return false;
    if (bug_.hides_exits) {
      std::erase_if(messages, [](auto& each) { return std::holds_alternative<VoteExit>(each); });
    }
    network_.send(node.rank, std::move(messages), now_);
    return true;
  }

  bool send_from_coordinator() {
    std::vector<Envelope> envelopes = coordinator_.take_messages();
    for (const auto& [to, message] : envelopes) {
      if (const auto* batch = std::get_if<Batch>(&message)) members_[batch->number].push_back(to);
    }
    if (bug_.tamper) bug_.tamper(envelopes);
    if (envelopes.empty()) return false;
    network_.send(std::move(envelopes));
    return true;
  }

  /// `way` is the function of the network that brings `receiver` a message on a link of `rank`.
  template <typename Way>
  bool deliver(Way way, Rank rank, Node& receiver) {
    if (!receiver.runs || !(network_.*way)(rank, receiver.client, now_)) return false;
    result_.relayed += way == &Network::deliver_from_relay ? 1 : 0;
    take_actions(receiver);
    return true;
  }

  bool release_held() {
    bool released = false;
    for (const Node& each : nodes_) released |= each.runs && network_.release(each.rank, now_);
    return released;
  }

  // The executor.

  static void take_actions(Node& node) {
    for (Action& action : node.client.take_actions()) {
      if (const auto* interrupt = std::get_if<Interrupt>(&action)) {
        node.interruption = interrupt->error;
        node.gpu = {};
        node.plans.clear();
        for (Action& queued : node.actions) {
          if (const auto* batch = std::get_if<Batch>(&queued)) {
            queued = Fail{batch->ids, interrupt->error};
          }
        }
      } else {
        node.actions.push_back(std::move(action));
      }
    }
  }

  bool execute(Node& node) {
    if (node.vote || node.actions.empty()) return false;
    if (const Batch* batch = node.batch()) return transfer(batch->number);
    if (std::holds_alternative<Drain>(node.actions.front())) {
      if (!node.gpu.is_idle()) return false;
      report_gpu(node);
    }
    std::visit(Overloaded{[&](const Finish& finish) { complete(node, finish.id, nullptr); },
                          [&](const Fail& fail) {
                            for (const OperationId id : fail.ids) complete(node, id, &fail.error);
                          },
                          [&](Drain drain) {
                            if (drain == Drain::after_abort) node.interruption.reset();
                            node.client.drained(drain);
                          },
                          [&](Vote vote) { begin_vote(node, vote); },
                          [](const auto&) { require(false, "unexpected action"); }},
               node.actions.front());
    node.actions.pop_front();
    take_actions(node);
    return true;
  }

  /// As on the strictest transport, data moves only while all members are in this very batch.
  bool transfer(std::uint64_t number) {
    const std::vector<Rank>& members = members_.at(number);
    const auto is_in_batch = [&](Rank rank) {
      const Batch* const batch = node(rank).batch();
      return node(rank).runs && batch != nullptr && batch->number == number;
    };
    if (!std::ranges::all_of(members, is_in_batch)) return false;

    std::set<std::vector<std::size_t>> contents;
    for (const Rank rank : members) {
      Node& member = node(rank);
      require(member.last_batch < number, "rank ", rank, " ran batch ", number, " out of order");
      if (number != kVoted) member.last_batch = number;
      std::vector<std::size_t> operations;
      for (const OperationId id : std::get<Batch>(member.actions.front()).ids) {
        operations.push_back(member.operation(id));
        if (schedule_.operations[operations.back()].descriptor->is_plan) {
          member.plans[operations.back()] = static_cast<PlanId>(number);
        }
        complete(member, id, nullptr);
      }
      contents.insert(operations);
      member.actions.pop_front();
    }
    require(contents.size() == 1, "members ran different operations as batch ", number);
    return true;
  }

  void complete(Node& node, OperationId id, const Error* error) {
    require(node.open.erase(id) == 1, "an operation completed twice on rank ", node.rank);
    const Outcome outcome = error != nullptr ? Outcome(error->code()) : std::nullopt;
    result_.outcomes.insert(outcome);
    const std::size_t operation = node.operation(id);
    if (operation == kReset && outcome != ErrorCode::aborted) node.reset_succeeded = !outcome;
    if (operation != kReset && schedule_.operations[operation].descriptor->kind == Kind::add_set) {
      node.failed_to_add_set |= outcome.has_value();
    }
    if (outcome == ErrorCode::aborted && !error->ranks().empty()) {
      // Only the plan monitor names ranks here. A tie between two names both.
      const bool is_named = std::ranges::count(error->ranks(), schedule_.deviant) == 1;
      require(schedule_.victim || (is_named && error->ranks().size() <= 2),
              "wrong blame: ", error->what());
      ++result_.deviants_named;
      return;
    }
    if (error != nullptr && is_explained_by_fault(node, *error)) return;

    const char* const account = error != nullptr ? error->what() : "success";
    if (operation == kReset) return require(!outcome, "reset on rank ", node.rank, ": ", account);
    const Planned& planned = schedule_.operations[operation];
    // Others may have taken the timeout and then left because of the victim, before this rank came.
    if (outcome == ErrorCode::peer && schedule_.victim &&
        std::ranges::count(planned.outcomes, ErrorCode::timeout) > 0 &&
        nodes_[static_cast<std::size_t>(error->ranks().front())].is_leaving) {
      return;
    }
    const Outcome agreed = outcomes_.try_emplace(operation, outcome).first->second;
    require(outcome == agreed && std::ranges::count(planned.outcomes, outcome) > 0,
            planned.descriptor->label(), " on rank ", node.rank, ": unexpected ", account);
  }

  [[nodiscard]] bool is_explained_by_fault(const Node& node, const Error& error) const {
    switch (error.code()) {
      case ErrorCode::aborted: return schedule_.has_abort && node.reset_succeeded != true;
      case ErrorCode::peer:
        return schedule_.victim && error.ranks() == std::vector{*schedule_.victim};
      case ErrorCode::not_initialized: return node.rank == schedule_.victim;
      default: return false;
    }
  }

  Node& node(Rank rank) { return nodes_[static_cast<std::size_t>(rank)]; }

  Random random_;
  Schedule schedule_;
  Topology topology_;
  Coordinator coordinator_;
  Network network_;
  const Bug& bug_;
  Result& result_;
  std::vector<Node> nodes_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Ballots> ballots_;
  Duration now_{};
  std::map<std::uint64_t, std::vector<Rank>> members_;
  std::map<std::size_t, Outcome> outcomes_;
};

}  // namespace

Result simulate(std::uint64_t seed, const Bug& bug) {
  Result result;
  try {
    Simulator(seed, bug, result).run();
  } catch (const std::exception& violation) {
    result.violation = violation.what();
  }
  return result;
}

}  // namespace roundel::simulation
