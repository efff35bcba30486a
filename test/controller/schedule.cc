#include "test/controller/schedule.h"

#include <algorithm>
#include <array>
#include <utility>

namespace roundel::simulation {
namespace {

using Verb = Step::Verb;
constexpr Outcome kSuccess = std::nullopt;

/// Mostly few ranks, where orders are explored best; now and then up to 64.
Rank draw_size(Random& random) {
  return 2 + random.below(random.one_in(20) ? 63 : 5);
}

class Author {
 public:
  Author(Schedule& schedule, Random& random)
      : schedule_(schedule), random_(random), registry_(schedule.ranks), sets_{registry_.at(0)} {}

  void write() {
    for (int i = random_.below(5); i > 0; --i) add_set();
    schedule_.initial_sets = registry_;
    for (int phase = 1 + random_.below(3); phase > 0; --phase) {
      if (random_.one_in(4)) add_set_at_run_time();
      if (random_.one_in(6)) deadlock();
      if (random_.one_in(3)) run_out_of_data();
      if (random_.one_in(3)) blocking_calls();
      if (random_.one_in(3)) steady_step();
      burst();
    }
    if (random_.one_in(3)) launch_plans();
    add_faults();
    all_do({Verb::reset});
    all_do({Verb::submit, plan({.name = "last"}, {kSuccess})});
    all_do({Verb::wait_for_all});
    all_do({Verb::leave});
  }

 private:
  SharedSet add_set() {
    std::vector<Rank> ranks;
    for (Rank rank = 0; rank < schedule_.ranks; ++rank) {
      if (!random_.one_in(3)) ranks.push_back(rank);
    }
    const auto is_twin = [&](const SharedSet& set) { return set->ranks == ranks; };
    if (ranks.empty() || std::ranges::any_of(sets_, is_twin)) return nullptr;
    return sets_.emplace_back(registry_.add(ranks));
  }

  void add_set_at_run_time() {
    const SharedSet set = add_set();
    if (!set) return;
    all_do({Verb::submit, plan({.kind = Kind::add_set, .members = set->ranks}, {kSuccess})});
    all_do({Verb::wait_for_all});
  }

  /// The case that votes serve best. Only their order tells unnamed calls apart.
  void blocking_calls() {
    for (int call = random_.below(6); call >= 0; --call) {
      const Rank impatient = random_.one_in(4) ? random_.below(schedule_.ranks) : -1;
      const std::size_t operation = plan({.tensors = {{DType::float32, {1}}}}, {kSuccess});
      all_do({Verb::submit, operation});
      if (impatient >= 0) {
        schedule_.operations[operation].outcomes.emplace_back(ErrorCode::timeout);
        program(impatient).push_back({Verb::cancel, operation});
      }
      if (call == 0 || !random_.one_in(3)) all_do({Verb::wait_for_all});
    }
  }

  /// All submit the same operations in the same order, and then wait.
  void steady_step() {
    for (int index = 1 + random_.below(4); index >= 0; --index) {
      all_do({Verb::submit, plan_operation(*sets_.front(), index, /*is_send=*/false)});
    }
    all_do({Verb::wait_for_all});
  }

  /// All create two CUDA plans, launch them in some order, and check the launches with a barrier.
  void launch_plans() {
    std::array<std::size_t, 2> plans{};
    for (std::size_t& created : plans) {
      created = plan({.tensors = {{DType::float32, {1}}}, .device = Device::cuda, .is_plan = true},
                     {kSuccess});
      all_do({Verb::submit, created});
      all_do({Verb::wait_for_all});
    }
    const int launches = 1 + random_.below(8);
    const int odd_launch = random_.one_in(2) ? random_.below(launches) : -1;
    if (odd_launch >= 0) schedule_.deviant = random_.below(schedule_.ranks);
    for (int launch = 0; launch < launches; ++launch) {
      const std::size_t usual = random_.below(plans.size());
      all_do({Verb::launch, plans.at(usual)});
      if (launch != odd_launch || !schedule_.deviant) continue;
      std::vector<Step>& steps = program(*schedule_.deviant);
      steps.pop_back();
      if (random_.one_in(2)) steps.push_back({Verb::launch, plans.at(1 - usual)});
    }
    all_do({Verb::verify_plans});
    all_do({Verb::submit,
            plan({.kind = Kind::barrier}, {schedule_.deviant ? ErrorCode::aborted : kSuccess})});
    all_do({Verb::wait_for_all});
  }

  /// Ranks block in two different operations on the global set.
  void deadlock() {
    const std::size_t first =
        plan({.name = random_.one_in(2) ? "left" : ""}, {ErrorCode::deadlock});
    const std::size_t second = plan({.kind = Kind::barrier}, {ErrorCode::deadlock});
    const Rank divide = 1 + random_.below(schedule_.ranks - 1);
    for (Rank rank = 0; rank < schedule_.ranks; ++rank) {
      program(rank).push_back({Verb::submit, rank < divide ? first : second});
    }
    all_do({Verb::wait_for_all});
  }

  /// Each rank takes part in some of a series of sums, on any set, and then joins.
  void run_out_of_data() {
    has_join_ = true;
    const int steps = 1 + random_.below(5);
    std::vector<int> taken(schedule_.programs.size());
    for (int& count : taken) count = random_.below(steps + 1);
    for (int step = 0; step < steps; ++step) {
      const SharedSet set = sets_[random_.below(sets_.size())];
      const std::size_t operation = plan({.set = set->id,
                                          .name = random_.one_in(2) ? concat("step ", step) : "",
                                          .tensors = {{DType::float32, {1}}}},
                                         {kSuccess});
      const bool blocks = random_.one_in(2);
      for (const Rank rank : set->ranks) {
        if (step >= taken[static_cast<std::size_t>(rank)]) continue;
        program(rank).push_back({Verb::submit, operation});
        if (blocks) program(rank).push_back({Verb::wait_for_all});
      }
    }
    all_do({Verb::submit, plan({.kind = Kind::join}, {kSuccess})});
    all_do({Verb::wait_for_all});
  }

  /// Ranks submit operations on several sets, each in an order of its own, and wait for them all.
  void burst() {
    std::vector<std::vector<Step>> steps(schedule_.programs.size());
    const SharedSet doomed = sets_.size() > 1 && random_.one_in(5) ? sets_.back() : nullptr;
    for (int index = random_.below(12); index >= 0; --index) {
      SharedSet set = sets_[random_.below(sets_.size())];
      const bool is_doomed = set == doomed;
      const bool is_send = set->size() > 1 && random_.one_in(5);
      if (is_send) set = pair_in(*set);
      const std::size_t operation = plan_operation(*set, index, is_send);
      if (is_doomed)
        schedule_.operations[operation].outcomes.emplace_back(ErrorCode::invalid_argument);
      const bool is_named = !schedule_.operations[operation].descriptor->name.empty();
      for (const Rank rank : set->ranks) add_step(steps, rank, {Verb::submit, operation}, is_named);
      if (!is_doomed && random_.one_in(8)) {
        schedule_.operations[operation].outcomes.emplace_back(ErrorCode::timeout);
        add_step(steps, member_of(*set), {Verb::cancel, operation}, false);
      }
    }
    if (doomed) {
      registry_.remove(doomed->ranks);
      sets_.pop_back();
      const auto removal = plan({.kind = Kind::remove_set, .members = doomed->ranks}, {kSuccess});
      for (Rank rank = 0; rank < schedule_.ranks; ++rank) {
        add_step(steps, rank, {Verb::submit, removal}, true);
      }
    }
    for (std::size_t rank = 0; rank < steps.size(); ++rank) {
      std::ranges::copy(steps[rank], std::back_inserter(schedule_.programs[rank]));
    }
    all_do({Verb::wait_for_all});
  }

  SharedSet pair_in(const ProcessSet& set) {
    const std::size_t second = 1 + random_.below(set.size() - 1);
    return subset_of(set, {set.ranks[random_.below(second)], set.ranks[second]});
  }

  std::size_t plan_operation(const ProcessSet& set, int index, bool is_send) {
    Descriptor descriptor{.kind = static_cast<Kind>(random_.below(6)), .set = set.id};
    if (is_send) {
      descriptor = {
          .kind = Kind::send_recv, .set = set.id, .root = member_of(set), .members = set.ranks};
    }
    if (descriptor.kind == Kind::barrier) return plan(descriptor, {kSuccess});
    // Names come back in later bursts, often with the same descriptor, which exercises the cache.
    if (!random_.one_in(3)) descriptor.name = to_text(index);
    descriptor.tensors = {{DType::float32, {1 + random_.below(2)}}};
    if (descriptor.kind == Kind::alltoall) descriptor.splits.assign(set.size(), 0);
    if (set.size() == 1 || !random_.one_in(8)) return plan(descriptor, {kSuccess});
    const std::size_t operation = plan(descriptor, {ErrorCode::mismatch});
    schedule_.operations[operation].mismatching_rank = member_of(set);
    return operation;
  }

  void add_faults() {
    const auto inject = [&](Verb verb) {
      const Rank rank = random_.below(schedule_.ranks);
      auto& steps = program(rank);
      steps.insert(steps.begin() + random_.below(std::ssize(steps) + 1), {verb});
      return rank;
    };
    for (int i = random_.one_in(3) ? 1 + random_.below(2) : 0; i > 0; --i) {
      inject(Verb::abort);
      schedule_.has_abort = true;
    }
    if (random_.one_in(4)) {
      // A departure would fail the join and leave the other sets running, but out of step.
      const std::size_t faults = has_join_ ? 2 : 3;
      const Verb fault =
          std::array{Verb::crash, Verb::freeze, Verb::leave}.at(random_.below(faults));
      schedule_.victim = inject(fault);
      schedule_.can_halt = fault != Verb::leave;
    }
  }

  /// Only named operations may be submitted in any order.
  void add_step(std::vector<std::vector<Step>>& all, Rank rank, Step step, bool anywhere) {
    auto& steps = all[static_cast<std::size_t>(rank)];
    steps.insert(anywhere ? steps.begin() + random_.below(std::ssize(steps) + 1) : steps.end(),
                 step);
  }

  std::size_t plan(const Descriptor& descriptor, std::vector<Outcome> outcomes) {
    schedule_.operations.push_back({.descriptor = std::make_shared<const Descriptor>(descriptor),
                                    .outcomes = std::move(outcomes)});
    return schedule_.operations.size() - 1;
  }

  void all_do(Step step) {
    for (auto& steps : schedule_.programs) steps.push_back(step);
  }
  Rank member_of(const ProcessSet& set) { return set.ranks[random_.below(set.size())]; }
  std::vector<Step>& program(Rank rank) {
    return schedule_.programs[static_cast<std::size_t>(rank)];
  }

  Schedule& schedule_;
  Random& random_;
  SetRegistry registry_;
  std::vector<SharedSet> sets_;
  bool has_join_ = false;
};

}  // namespace

Schedule::Schedule(Random& random)
    : ranks(draw_size(random)), initial_sets(ranks), programs(static_cast<std::size_t>(ranks)) {
  settings.fusion_threshold = std::array<std::size_t, 3>{0, 12, 1000}.at(random.below(3U));
  settings.cache_capacity = std::array<std::size_t, 3>{0, 2, 1000}.at(random.below(3U));
  settings.peer_timeout = std::chrono::seconds(8);
  settings.deadlock_timeout = std::chrono::seconds(3);
  settings.nccl_timeout = std::chrono::seconds(12);
  // The deadline would end a stuck job too, and so hide it.
  settings.stall_deadline = std::nullopt;
  has_votes = !random.one_in(4);
  const int host_count = 1 + random.below(3);
  for (Rank rank = 0; rank < ranks; ++rank) hosts.push_back(to_text(random.below(host_count)));
  Author(*this, random).write();
}

}  // namespace roundel::simulation
