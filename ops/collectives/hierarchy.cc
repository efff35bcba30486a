#include "ops/collectives/collectives.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "ops/collectives/reducer.h"

namespace roundel {
namespace {

/// Up to this size, latency matters more than bandwidth.
constexpr std::size_t kMaxSmallBytes = std::size_t{64} << 10;

/// What one host does in one step.
struct ScheduleStep {
  struct Endpoint {
    std::size_t host;
    std::size_t part;
  };
  enum class Effect : std::uint8_t {
    /// Reduce the received data into this host's part.
    combine,
    /// Like `combine`, but this is the part's last reduction, so the postscale is applied.
    complete,
    /// The received data is the final result, and overwrites the part.
    replace,
  };

  std::optional<Endpoint> to;
  std::optional<Endpoint> from;
  Effect effect = Effect::replace;
};

/// An allreduce algorithm between hosts, as one host's sends and receives. All hosts have the same
/// number of steps and take them in lockstep.
struct Schedule {
  /// The number of parts into which the data is cut.
  std::size_t parts;
  std::vector<ScheduleStep> steps;
};

using enum ScheduleStep::Effect;

/// Minimizes bytes: each host sends less than twice the data, in 2 (hosts - 1) steps.
Schedule ring(std::size_t host, std::size_t hosts) {
  Schedule schedule{.parts = hosts};
  const auto behind = [=](std::size_t distance) { return (host + 2 * hosts - distance) % hosts; };
  // Each part travels around the ring twice: first to be reduced, then to be distributed.
  for (std::size_t index = 0; index < 2 * (hosts - 1); ++index) {
    ScheduleStep step{.to = {{.host = (host + 1) % hosts, .part = behind(index)}},
                      .from = {{.host = behind(1), .part = behind(index + 1)}}};
    if (index + 2 <= hosts) step.effect = index + 2 == hosts ? complete : combine;
    schedule.steps.push_back(step);
  }
  return schedule;
}

/// Minimizes steps: log2(hosts), plus two if that is not whole. Each step sends all of the data.
Schedule recursive_doubling(std::size_t host, std::size_t hosts) {
  // Each host beyond the largest power of two sends its data to a partner, and awaits the result.
  const std::size_t core = std::bit_floor(hosts);
  const bool in_core = host < core;
  const auto whole = [=](std::size_t peer, bool active) {
    return active && peer < hosts ? std::optional(ScheduleStep::Endpoint{peer, 0}) : std::nullopt;
  };

  Schedule schedule{.parts = 1};
  if (core != hosts) {
    schedule.steps.push_back({whole(host ^ core, !in_core), whole(host ^ core, in_core), combine});
  }
  for (std::size_t bit = 1; bit < core; bit *= 2) {
    const auto partner = whole(host ^ bit, in_core);
    schedule.steps.push_back({partner, partner, 2 * bit == core ? complete : combine});
  }
  if (core != hosts) {
    schedule.steps.push_back({whole(host ^ core, in_core), whole(host ^ core, !in_core), replace});
  }
  return schedule;
}

/// Splits a reduction into its three stages, so that each scale factor is applied exactly once.
struct Stages {
  Reduction on_host;
  Reduction combine;
  Reduction complete;

  Stages(DType dtype, const Reduction& whole, std::size_t members) {
    const bool averages = whole.op == ReduceOp::average;
    on_host.op = combine.op = complete.op = averages ? ReduceOp::sum : whole.op;
    on_host.prescale = whole.prescale;
    complete.postscale = whole.postscale;
    // A partial sum in float16 could overflow where the average would not.
    Reduction& divider = dtype == DType::float16 ? on_host : complete;
    if (averages) divider.postscale /= static_cast<double>(members);
  }
};

/// The data is cut into chunks, and each chunk into one piece for each rail. Rail i consists of the
/// i-th member of every host. For each piece of its rail, a member
///
/// 1. reduces the piece over the members of its host, through shared memory,
/// 2. allreduces it with the other hosts, in the steps of a `Schedule`, and
/// 3. sends the result to the other members of its host.
///
/// Each step takes one round, and a round runs all steps on successive chunks, so the work in
/// shared memory overlaps the network transfers. The outputs hold the partial results.
class HierarchicalAllreduce {
 public:
  HierarchicalAllreduce(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                        const BufferList& inputs, const BufferList& outputs)
      : context_(context),
        me_(context.own_member()),
        here_(context.position(me_)),
        local_size_(context.local_group().size()),
        inputs_(inputs),
        outputs_(outputs),
        stages_(dtype, reduction, context.set().size()),
        reducer_(dtype, outputs, context.joined_count()),
        rails_(count_rails()),
        schedule_(choose_schedule()),
        local_(context.local_group(), rails_ + 1),
        network_(context.full_group(), schedule_.steps.size()),
        chunk_bytes_(rails_ *
                     std::min(local_.slot_bytes(), network_.slot_bytes() * schedule_.parts)),
        first_write_(find_first_writes()) {}

  void run() {
    const std::size_t chunks = (inputs_.size() + chunk_bytes_ - 1) / chunk_bytes_;
    for (round_ = 0; round_ <= chunks + schedule_.steps.size(); ++round_) {
      if (here_.index < rails_) post_network_steps();
      run_local_steps();
      if (here_.index < rails_) finish_network_steps();
    }
  }

 private:
  [[nodiscard]] bool is_small() const { return inputs_.size() <= kMaxSmallBytes; }

  [[nodiscard]] std::size_t count_rails() const {
    const auto size = [](const auto& members) { return members.size(); };
    return is_small() ? 1 : std::ranges::min_element(context_.hosts(), {}, size)->size();
  }

  /// For two hosts, recursive doubling sends no more bytes than a ring.
  [[nodiscard]] Schedule choose_schedule() const {
    const std::size_t hosts = context_.hosts().size();
    return (is_small() || hosts == 2 ? recursive_doubling : ring)(here_.host, hosts);
  }

  /// A member that is alone on its host, and has nothing to scale, needs no local reduction.
  [[nodiscard]] bool skips_local_reduce() const {
    return local_size_ == 1 && stages_.on_host == stages_.combine;
  }

  /// For each part, the first step that writes to it.
  [[nodiscard]] std::vector<std::size_t> find_first_writes() const {
    std::vector<std::size_t> first(schedule_.parts, schedule_.steps.size());
    for (std::size_t step = schedule_.steps.size(); step-- > 0;) {
      if (const auto& from = schedule_.steps[step].from) first[from->part] = step;
    }
    return first;
  }

  /// The buffers that hold the current value of `part` when `step` begins.
  [[nodiscard]] const BufferList& current(std::size_t step, std::size_t part) const {
    return skips_local_reduce() && step <= first_write_[part] ? inputs_ : outputs_;
  }

  /// A rail's piece of the chunk that entered the pipeline `age` rounds ago.
  [[nodiscard]] Range piece(std::size_t age, std::size_t rail) const {
    if (age > round_ || rail >= rails_) return {};
    return slice(inputs_.part((round_ - age) * chunk_bytes_, chunk_bytes_), rail, rails_);
  }

  [[nodiscard]] Range range_of(std::size_t step, const ScheduleStep::Endpoint& endpoint) const {
    return slice(piece(step + 1, here_.index), endpoint.part, schedule_.parts);
  }

  [[nodiscard]] std::size_t member_of(const ScheduleStep::Endpoint& endpoint) const {
    return context_.hosts()[endpoint.host][here_.index];
  }

  void post_network_steps() {
    network_.begin();
    for (std::size_t step = 0; step < schedule_.steps.size(); ++step) {
      const auto& [to, from, effect] = schedule_.steps[step];
      if (to) network_.send(member_of(*to), step, current(step, to->part), range_of(step, *to));
      if (from) network_.receive(member_of(*from), step, range_of(step, *from).size);
    }
    network_.post();
  }

  void finish_network_steps() {
    for (const Rounds::Received& received : network_.await()) {
      const ScheduleStep& step = schedule_.steps[received.slot];
      const ScheduleStep::Endpoint from = step.from.value_or(ScheduleStep::Endpoint());
      const Range range = range_of(received.slot, from);
      if (step.effect == ScheduleStep::Effect::replace) {
        outputs_.write(range.offset, received.bytes);
        continue;
      }
      const bool is_last = step.effect == ScheduleStep::Effect::complete;
      reducer_.reduce(is_last ? stages_.complete : stages_.combine, range,
                      {me_, current(received.slot, from.part)}, {&received, 1});
    }
  }

  void run_local_steps() {
    if (skips_local_reduce()) return;
    const std::size_t done_age = schedule_.steps.size() + 1;
    const std::size_t done_slot = rails_;
    const Range mine = piece(0, here_.index);
    local_.begin();
    local_.send_to_all(done_slot, outputs_, piece(done_age, here_.index));
    for (std::size_t rail = 0; rail < rails_; ++rail) {
      local_.send(rail, rail, inputs_, piece(0, rail));
    }
    for (std::size_t member = 0; member < local_size_; ++member) {
      local_.receive(member, here_.index, mine.size);
    }
    for (std::size_t rail = 0; rail < rails_; ++rail) {
      local_.receive(rail, done_slot, piece(done_age, rail).size);
    }

    const auto received = local_.exchange();
    const std::size_t to_reduce = mine.size == 0 ? 0 : local_size_ - 1;
    reducer_.reduce(stages_.on_host, mine, {here_.index, inputs_}, received.first(to_reduce));
    for (const Rounds::Received& done : received.subspan(to_reduce)) {
      outputs_.write(piece(done_age, done.member).offset, done.bytes);
    }
  }

  const CollectiveContext& context_;
  std::size_t me_;
  CollectiveContext::HostPosition here_;
  std::size_t local_size_;
  const BufferList& inputs_;
  const BufferList& outputs_;
  Stages stages_;
  Reducer reducer_;
  std::size_t rails_;
  Schedule schedule_;
  Rounds local_;
  Rounds network_;
  std::size_t chunk_bytes_;
  std::vector<std::size_t> first_write_;
  std::size_t round_ = 0;
};

}  // namespace

bool reduces_in_stages(DType dtype, const Reduction& reduction) {
  const bool is_scaled =
      reduction.op == ReduceOp::average || reduction.prescale != 1 || reduction.postscale != 1;
  return is_real_float(dtype) || is_complex(dtype) || !is_scaled;
}

void hierarchical_allreduce(const CollectiveContext& context, DType dtype,
                            const Reduction& reduction, const BufferList& inputs,
                            const BufferList& outputs) {
  HierarchicalAllreduce(context, dtype, reduction, inputs, outputs).run();
}

}  // namespace roundel
