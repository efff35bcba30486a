#include "ops/collectives/hierarchy.h"

#include <algorithm>

#include "ops/collectives/hops.h"
#include "ops/collectives/reducer.h"

namespace roundel {
namespace {

/// Up to this size, latency counts for more than bandwidth.
constexpr std::size_t kMostSmallBytes = std::size_t{64} << 10;

/// One reduction, split so that each factor is applied once.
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

/// The data is cut into chunks, and each chunk into a piece for each lane. Lane i is the i-th
/// member of every host. For a piece, that member
///
/// 1. reduces what its neighbours have of it,
/// 2. takes the hops of a `Schedule` with the other hosts, and
/// 3. shares the result with its neighbours.
///
/// Each of those takes a round, and a round does all of them for successive chunks, so shared
/// memory is worked on while the network carries. The outputs hold the partial results.
class Pipeline {
 public:
  Pipeline(const CollectiveContext& context, DType dtype, const Reduction& reduction,
           const BufferList& inputs, const BufferList& outputs)
      : league_(context),
        me_(context.everyone().me),
        here_(context.place(me_)),
        neighbours_(context.neighbours().size()),
        inputs_(inputs),
        outputs_(outputs),
        stages_(dtype, reduction, context.set().size()),
        reducer_(dtype, outputs, context.absent()),
        lanes_(count_lanes()),
        schedule_(choose_schedule()),
        local_(context.neighbours(), lanes_ + 1),
        network_(context.everyone(), schedule_.hops.size()),
        chunk_bytes_(lanes_ *
                     std::min(local_.slot_bytes(), network_.slot_bytes() * schedule_.parts)),
        first_change_(find_first_changes()) {}

  void run() {
    const std::size_t chunks = (inputs_.size() + chunk_bytes_ - 1) / chunk_bytes_;
    for (round_ = 0; round_ <= chunks + schedule_.hops.size(); ++round_) {
      if (here_.index < lanes_) post_hops();
      work_on_host();
      if (here_.index < lanes_) finish_hops();
    }
  }

 private:
  [[nodiscard]] bool is_small() const { return inputs_.size() <= kMostSmallBytes; }

  [[nodiscard]] std::size_t count_lanes() const {
    const auto size = [](const auto& members) { return members.size(); };
    return is_small() ? 1 : std::ranges::min_element(league_.hosts(), {}, size)->size();
  }

  /// For two hosts, doubling sends no more than a ring.
  [[nodiscard]] Schedule choose_schedule() const {
    const std::size_t hosts = league_.hosts().size();
    return (is_small() || hosts == 2 ? recursive_doubling : ring)(here_.host, hosts);
  }

  /// A member that is alone on its host, with nothing to scale, has no first step to take.
  [[nodiscard]] bool skips_first_step() const {
    return neighbours_ == 1 && stages_.on_host == stages_.combine;
  }

  /// For each part, the hop that first writes to it.
  [[nodiscard]] std::vector<std::size_t> find_first_changes() const {
    std::vector<std::size_t> first(schedule_.parts, schedule_.hops.size());
    for (std::size_t step = schedule_.hops.size(); step-- > 0;) {
      if (const auto& from = schedule_.hops[step].from) first[from->part] = step;
    }
    return first;
  }

  /// Where a part is when hop `step` begins.
  [[nodiscard]] const BufferList& current(std::size_t step, std::size_t part) const {
    return skips_first_step() && step <= first_change_[part] ? inputs_ : outputs_;
  }

  /// A lane's piece of the chunk that entered the pipeline `age` rounds ago.
  [[nodiscard]] Range piece(std::size_t age, std::size_t lane) const {
    if (age > round_ || lane >= lanes_) return {};
    return slice(inputs_.part((round_ - age) * chunk_bytes_, chunk_bytes_), lane, lanes_);
  }

  [[nodiscard]] Range range_of(std::size_t step, const Hop::Leg& leg) const {
    return slice(piece(step + 1, here_.index), leg.part, schedule_.parts);
  }

  [[nodiscard]] std::size_t member_of(const Hop::Leg& leg) const {
    return league_.hosts()[leg.host][here_.index];
  }

  void post_hops() {
    network_.begin();
    for (std::size_t step = 0; step < schedule_.hops.size(); ++step) {
      const auto& [to, from, effect] = schedule_.hops[step];
      if (to) network_.send(member_of(*to), step, current(step, to->part), range_of(step, *to));
      if (from) network_.expect(member_of(*from), step, range_of(step, *from).size);
    }
    network_.post();
  }

  void finish_hops() {
    for (const Rounds::Arrival& arrival : network_.await()) {
      const Hop& hop = schedule_.hops[arrival.slot];
      const Hop::Leg from = hop.from.value_or(Hop::Leg());
      const Range range = range_of(arrival.slot, from);
      if (hop.effect == Hop::Effect::replace) {
        outputs_.write(range.offset, arrival.bytes);
        continue;
      }
      reducer_.reduce(hop.effect == Hop::Effect::complete ? stages_.complete : stages_.combine,
                      range, {me_, current(arrival.slot, from.part)}, {&arrival, 1});
    }
  }

  void work_on_host() {
    if (skips_first_step()) return;
    const std::size_t done_age = schedule_.hops.size() + 1;
    const std::size_t done_slot = lanes_;
    const Range mine = piece(0, here_.index);
    local_.begin();
    local_.send_to_all(done_slot, outputs_, piece(done_age, here_.index));
    for (std::size_t lane = 0; lane < lanes_; ++lane) {
      local_.send(lane, lane, inputs_, piece(0, lane));
    }
    for (std::size_t member = 0; member < neighbours_; ++member) {
      local_.expect(member, here_.index, mine.size);
    }
    for (std::size_t lane = 0; lane < lanes_; ++lane) {
      local_.expect(lane, done_slot, piece(done_age, lane).size);
    }

    const auto arrivals = local_.exchange();
    const std::size_t shares = mine.size == 0 ? 0 : neighbours_ - 1;
    reducer_.reduce(stages_.on_host, mine, {here_.index, inputs_}, arrivals.first(shares));
    for (const Rounds::Arrival& done : arrivals.subspan(shares)) {
      outputs_.write(piece(done_age, done.member).offset, done.bytes);
    }
  }

  const CollectiveContext& league_;
  std::size_t me_;
  CollectiveContext::Place here_;
  std::size_t neighbours_;
  const BufferList& inputs_;
  const BufferList& outputs_;
  Stages stages_;
  Reducer reducer_;
  std::size_t lanes_;
  Schedule schedule_;
  Rounds local_;
  Rounds network_;
  std::size_t chunk_bytes_;
  std::vector<std::size_t> first_change_;
  std::size_t round_ = 0;
};

}  // namespace

bool reduces_in_stages(DType dtype, const Reduction& reduction) {
  const bool is_scaled =
      reduction.op == ReduceOp::average || reduction.prescale != 1 || reduction.postscale != 1;
  return is_real_float(dtype) || is_complex(dtype) || !is_scaled;
}

void allreduce_by_host(const CollectiveContext& context, DType dtype, const Reduction& reduction,
                       const BufferList& inputs, const BufferList& outputs) {
  Pipeline(context, dtype, reduction, inputs, outputs).run();
}

}  // namespace roundel
