#include "runtime/negotiation/shm_negotiator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/thread.h"
#include "controller/fusion.h"
#include "ops/kernels/reduce.h"

namespace roundel {
namespace {

/// If a rank is later than this, the few microseconds that a vote saves no longer matter.
constexpr Duration kVoteTimeout = std::chrono::milliseconds(5);
constexpr std::size_t kMaxPayloadBytes = 1024;

/// A rank's slot holds the time of its vote, then its proposal, then any payload. No proposal is a
/// prefix of another, so slots can be compared without their lengths.
constexpr std::size_t kTimeBytes = sizeof(Clock::time_point);
constexpr std::size_t kMaxProposalBytes = shm::kProposalSlotBytes - kTimeBytes - kMaxPayloadBytes;

/// The first value of a burst's proposal. A single call's proposal starts with its kind instead.
constexpr int kBurstMark = static_cast<int>(Kind::last) + 1;

/// Returns the size of the data that travels with the vote, or nothing if the operation needs a
/// transport. This depends only on the descriptor, so all ranks decide alike.
std::optional<std::size_t> payload_bytes(const Descriptor& descriptor) {
  if (descriptor.kind == Kind::barrier) return 0;
  const bool is_plain_reduction =
      descriptor.kind == Kind::allreduce && descriptor.reduction.op != ReduceOp::adasum;
  const bool can_travel = is_plain_reduction || descriptor.kind == Kind::broadcast;
  if (!can_travel || descriptor.tensors.size() != 1 ||
      descriptor.tensors.front().bytes() > kMaxPayloadBytes) {
    return std::nullopt;
  }
  return descriptor.tensors.front().bytes();
}

}  // namespace

ShmNegotiator::ShmNegotiator(const Job& job, profiling::Recorder& recorder)
    : segment_(job.fabric.network || job.settings.cache_capacity == 0 ? nullptr
                                                                      : job.fabric.segment),
      recorder_(recorder),
      rank_(job.launch_info.rank),
      ranks_(job.topology.size()),
      spin_(job.spin),
      fusion_threshold_(job.settings.fusion_threshold) {}

std::optional<VoteState> ShmNegotiator::read_state() const {
  const VoteState seen = vote_state();
  return seen.disabled ? std::nullopt : std::optional(seen);
}

ShmNegotiator::Outcome ShmNegotiator::vote(const VoteState& seen, Clock::time_point arrival,
                                           Work& work, Timeout timeout) {
  const Descriptor& descriptor = *work.descriptor;
  proposal_.clear();
  wire::Writer(proposal_).write(descriptor);
  std::byte* const payload = publish(seen, arrival);
  if (payload == nullptr) return Outcome::undecided;
  const std::optional<std::size_t> bytes = payload_bytes(descriptor);
  const bool gives = descriptor.kind == Kind::allreduce || descriptor.root == rank_;
  if (bytes.value_or(0) != 0 && gives) work.inputs.front().read(0, {payload, *bytes});

  if (!cast_vote(seen, timeout)) return Outcome::undecided;
  if (recorder_.is_active()) record_arrivals(seen, work.descriptor);
  if (!bytes) return Outcome::agreed;
  const profiling::TransferSpan span(recorder_, std::array{&work});
  if (*bytes != 0) combine_payloads(seen, work, *bytes);
  return Outcome::done;
}

std::vector<Batch> ShmNegotiator::vote(const VoteState& seen, Clock::time_point arrival,
                                       std::span<const Request> requests, Timeout timeout) {
  proposal_.clear();
  wire::Writer out(proposal_);
  out.write(kBurstMark);
  out.write(fusion_threshold_);
  out.write(requests.size());
  for (const Request& request : requests) {
    if (proposal_.size() <= kMaxProposalBytes) out.write(*request.descriptor);
  }
  if (publish(seen, arrival) == nullptr || !cast_vote(seen, timeout)) return {};
  if (recorder_.is_active()) {
    for (const Request& request : requests) record_arrivals(seen, request.descriptor);
  }
  return make_voted_batches(requests, rank_, ranks_, fusion_threshold_);
}

void ShmNegotiator::sync_with_coordinator(bool has_messages, bool is_idle) {
  if (segment_ == nullptr) return;
  change([=](const VoteState& now) {
    const VoteState next = now.after_coordinator(has_messages, is_idle);
    return next == now ? std::nullopt : std::optional(next);
  });
}

template <typename Change>
bool ShmNegotiator::change(Change next_of) {
  std::atomic<std::uint64_t>& word = segment_->vote_state();
  std::uint64_t bits = word;
  std::optional<VoteState> next;
  do {
    next = next_of(std::bit_cast<VoteState>(bits));
    if (!next) return false;
  } while (!word.compare_exchange_weak(bits, std::bit_cast<std::uint64_t>(*next)));

  const auto before = std::bit_cast<VoteState>(bits);
  if (before.votes != 0 && next->round != before.round) {
    for (Rank rank = 0; rank < ranks_; ++rank) segment_->doorbell(rank).ring();
  }
  return true;
}

VoteState ShmNegotiator::vote_state() const {
  return std::bit_cast<VoteState>(segment_->vote_state().load());
}

std::byte* ShmNegotiator::publish(const VoteState& seen, Clock::time_point arrival) {
  if (proposal_.size() > kMaxProposalBytes) return nullptr;
  // Slots alternate by parity, because other ranks may still be reading the previous round's.
  std::byte* const proposal_slot = segment_->proposal_slot(rank_, seen.parity);
  std::memcpy(proposal_slot, &arrival, kTimeBytes);
  return std::ranges::copy(proposal_, proposal_slot + kTimeBytes).out;
}

bool ShmNegotiator::cast_vote(const VoteState& seen, Timeout timeout) {
  if (!change([&](const VoteState& now) { return now.with_vote(seen, ranks_); }) ||
      !await_result(seen, std::min(kVoteTimeout, timeout.value_or(kVoteTimeout)))) {
    return false;
  }
  for (Rank rank = 0; rank < ranks_; ++rank) {
    const std::byte* const theirs = segment_->proposal_slot(rank, seen.parity) + kTimeBytes;
    if (std::memcmp(theirs, proposal_.data(), proposal_.size()) != 0) return false;
  }
  return true;
}

bool ShmNegotiator::await_result(const VoteState& seen, Duration timeout) {
  const auto is_over = [&] { return vote_state().result_of(seen) != VoteState::Result::open; };
  if (!spin_until(spin_, is_over)) {
    const Clock::time_point end = Clock::now() + timeout;
    for (Duration left = timeout; left > Duration() && !is_over(); left = end - Clock::now()) {
      segment_->doorbell(rank_).sleep_unless(is_over, left);
    }
    change([&](const VoteState& now) {
      return now.round == seen.round ? std::optional(now.closed()) : std::nullopt;
    });
  }
  return vote_state().result_of(seen) == VoteState::Result::completed;
}

void ShmNegotiator::record_arrivals(const VoteState& seen, const SharedDescriptor& operation) {
  profiling::Negotiated event{.operation = operation};
  for (Rank rank = 0; rank < ranks_; ++rank) {
    profiling::Arrival& arrival = event.arrivals.emplace_back(profiling::Arrival{.rank = rank});
    std::memcpy(&arrival.time, segment_->proposal_slot(rank, seen.parity), kTimeBytes);
  }
  recorder_.record(std::move(event));
}

void ShmNegotiator::combine_payloads(const VoteState& seen, Work& work, std::size_t bytes) {
  const Descriptor& descriptor = *work.descriptor;
  const TensorView& output = work.outputs.front();
  const auto payload_of = [&](Rank rank) {
    return segment_->proposal_slot(rank, seen.parity) + kTimeBytes + proposal_.size();
  };
  if (descriptor.kind == Kind::broadcast) {
    const bool has_it = rank_ == descriptor.root && output == work.inputs.front();
    if (!has_it) output.write(0, {payload_of(descriptor.root), bytes});
    return;
  }
  sources_.clear();
  for (Rank rank = 0; rank < ranks_; ++rank) sources_.push_back(payload_of(rank));
  std::array<std::byte, kMaxPayloadBytes> memory;
  const std::span result(memory.data(), bytes);
  const kernels::DefaultRounding rounding;
  kernels::reduce(descriptor.tensors.front().dtype, descriptor.reduction,
                  {.sources = sources_, .into = result});
  output.write(0, result);
}

}  // namespace roundel
