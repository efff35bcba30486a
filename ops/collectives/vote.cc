#include "ops/collectives/vote.h"

#include <algorithm>
#include <cstring>

#include "base/wire.h"
#include "ops/collectives/stages.h"
#include "ops/kernels/reduce.h"

namespace roundel {
namespace {

/// In a job on one host, every rank reads all ranks' data.
constexpr std::size_t kMaxOneHostBytes = 1024;

using shm::VoteCount;

/// The values of `VoteCount::ballots` that no host can reach by counting.
constexpr std::uint16_t kWithdrawn = 0xffff;
constexpr std::uint16_t kAgreed = 0xfffe;
static_assert(limits::kRanks + 1 < kAgreed);

VoteCount count_of(VoteId id, std::uint16_t ballots) {
  return {.term = id.term, .index = static_cast<std::uint16_t>(id.index), .ballots = ballots};
}

bool is_about(VoteCount count, VoteId id) {
  return count == count_of(id, count.ballots);
}

}  // namespace

std::size_t BallotExchange::Ballot::size() const {
  static_assert(sizeof(Ballot) <= shm::kBallotBytes);
  return offsetof(Ballot, body) + digests * sizeof(Digest) + (has_data ? data_bytes : 0);
}

std::span<const std::byte> BallotExchange::Ballot::bytes() const {
  return {reinterpret_cast<const std::byte*>(this), size()};
}

const std::byte* BallotExchange::Ballot::data() const {
  return std::as_bytes(std::span(body).subspan(1)).data();
}

std::byte* BallotExchange::Ballot::data() {
  return std::as_writable_bytes(std::span(body).subspan(1)).data();
}

void BallotExchange::Ballot::compare(const Ballot& other, Result& result) const {
  const std::span own = std::span(body).first(result.agreed);
  const auto difference = std::ranges::mismatch(own, std::span(other.body).first(other.digests));
  result.agreed = static_cast<std::size_t>(difference.in1 - own.begin());
  result.is_done = result.is_done && other.has_data && result.agreed == 1;
}

void BallotExchange::Ballot::narrow_to(Result result) {
  digests = static_cast<std::uint16_t>(result.agreed);
  has_data = result.is_done;
}

BallotExchange::BallotExchange(const Fabric& fabric, const ProcessSet& world, Rank rank,
                               const std::atomic<VoteAdvice>& advice)
    : fabric_(fabric),
      advice_(advice),
      local_rank_(fabric.locations[static_cast<std::size_t>(rank)].local_rank),
      local_size_(static_cast<Rank>(fabric.global_layout.local_ranks.size())),
      context_(fabric, world, {}, rank, on_wait_) {
  if (!context_.spans_hosts()) return;
  schedule_ = recursive_doubling(context_.position().host, context_.layout().hosts.size());
}

BallotExchange::Result BallotExchange::vote(VoteId id, std::span<const Digest> digests, Work* call,
                                            const WaitCallback& on_wait) {
  id_ = id;
  on_wait_ = std::cref(on_wait);
  const shm::Segment& segment = fabric_.memory->segment();
  shm::prefetch_to_write(&segment.vote_count());
  fill_ballot(digests, call);
  add_to_count();

  Result result;
  std::array<std::byte, kMaxOneHostBytes> reduced;
  const std::byte* data = reduced.data();
  if (!context_.spans_hosts()) {
    if (!await_count(local_size_)) return {};
    // All ranks are in this vote, so none still reads the slot that the next one uses.
    shm::prefetch_to_write(segment.ballot(local_rank_, (id_.index + 1) % 2));
    result = merge_on_host(payload_ ? payload_->reduction : Reduction(), reduced.data());
  } else {
    // The leader counts once more when its ballot has become the result.
    if (!await_count(local_rank_ == 0 ? local_size_ : local_size_ + 1)) return {};
    if (local_rank_ == 0) {
      if (!merge_between_hosts()) return {};
      add_to_count();
    }
    const Ballot& merged = ballot_of(0);
    result = {.agreed = merged.digests, .is_done = merged.has_data};
    data = merged.data();
  }

  if (!result.is_done || !payload_ || payload_->bytes == 0) return result;
  const TensorView& output = call->outputs.front();
  const bool is_source = call->descriptor->kind == Kind::broadcast &&
                         call->descriptor->root == context_.own_rank() &&
                         output == call->inputs.front();
  if (!is_source) output.write(0, {data, payload_->bytes});
  return result;
}

/// Slots alternate, because other ranks may still be reading those of the vote before.
BallotExchange::Ballot& BallotExchange::ballot_of(Rank local_rank) const {
  return *reinterpret_cast<Ballot*>(fabric_.memory->segment().ballot(local_rank, id_.index % 2));
}

/// This depends only on the descriptor, so ranks whose digests are equal decide alike.
std::optional<BallotExchange::Payload> BallotExchange::payload_of(const Descriptor& call) const {
  if (call.kind == Kind::barrier) return Payload();
  if (call.tensors.size() != 1) return std::nullopt;
  const TensorType& type = call.tensors.front();
  if (!is_small(type.bytes())) return std::nullopt;
  // A broadcast is the sum of the root's bytes and the other ranks' zeros.
  if (call.kind == Kind::broadcast) return Payload{.bytes = type.bytes()};
  if (call.kind != Kind::allreduce || call.reduction.op == ReduceOp::adasum ||
      (context_.spans_hosts() && !Stages::are_allowed(context_, type.dtype, call.reduction))) {
    return std::nullopt;
  }
  return Payload{type.dtype, call.reduction, type.bytes()};
}

/// Between hosts, those are the sizes for which an allreduce would take the ballots' route anyway.
bool BallotExchange::is_small(std::size_t bytes) const {
  if (!context_.spans_hosts()) return bytes <= kMaxOneHostBytes;
  return bytes <= kMaxOneRailBytes &&
         choose_algorithm(context_.layout().hosts.size(), bytes) == recursive_doubling;
}

void BallotExchange::fill_ballot(std::span<const Digest> digests, const Work* call) {
  payload_ = call != nullptr ? payload_of(*call->descriptor) : std::nullopt;
  Ballot& ballot = ballot_of(local_rank_);
  ballot.id = id_;
  ballot.arrival = Clock::now();
  ballot.digests = static_cast<std::uint16_t>(digests.size());
  ballot.data_bytes = static_cast<std::uint32_t>(payload_ ? payload_->bytes : 0);
  ballot.has_data = payload_.has_value();
  std::ranges::copy(digests, ballot.body.begin());
  if (ballot.data_bytes == 0) return;
  const std::span data(ballot.data(), ballot.data_bytes);
  const Descriptor& descriptor = *call->descriptor;
  if (descriptor.kind == Kind::allreduce || descriptor.root == context_.own_rank()) {
    call->inputs.front().read(0, data);
  } else {
    std::ranges::fill(data, std::byte{});
  }
}

void BallotExchange::add_to_count() {
  std::atomic<VoteCount>& word = fabric_.memory->segment().vote_count();
  VoteCount seen = word;
  VoteCount next{};
  do {
    if (seen == count_of(id_, kWithdrawn)) return;
    next = count_of(id_, is_about(seen, id_) ? seen.ballots + 1 : 1);
  } while (!word.compare_exchange_weak(seen, next));

  if (next.ballots < local_size_) return;
  if (context_.spans_hosts() && next.ballots == local_size_) {
    return fabric_.memory->segment().doorbell(0).ring();
  }
  wake_host();
}

bool BallotExchange::await_count(Rank count) {
  std::uint16_t ballots = 0;
  const auto is_over = [&] {
    const VoteAdvice advice = advice_;
    if (advice != VoteAdvice::wait) withdraw();
    // A rank goes on to the next vote only if this one has agreed.
    const VoteCount seen = fabric_.memory->segment().vote_count();
    ballots = is_about(seen, id_) ? seen.ballots : kAgreed;
    return ballots >= count || advice == VoteAdvice::give_up;
  };
  fabric_.memory->wait_until(is_over, on_wait_, kVoteWaitPeriod);
  return ballots >= count && ballots != kWithdrawn;
}

void BallotExchange::withdraw() {
  std::atomic<VoteCount>& word = fabric_.memory->segment().vote_count();
  for (VoteCount seen = word; is_about(seen, id_) && seen.ballots < local_size_;) {
    if (word.compare_exchange_weak(seen, count_of(id_, kWithdrawn))) return wake_host();
  }
}

void BallotExchange::wake_host() const {
  for (Rank rank = 0; rank < local_size_; ++rank) fabric_.memory->segment().doorbell(rank).ring();
}

BallotExchange::Result BallotExchange::merge_on_host(const Reduction& reduction, std::byte* into) {
  const Ballot& own = ballot_of(local_rank_);
  Result result{.agreed = own.digests, .is_done = own.has_data};
  sources_.clear();
  for (Rank rank = 0; rank < local_size_; ++rank) {
    if (rank != local_rank_) own.compare(ballot_of(rank), result);
    sources_.push_back(ballot_of(rank).data());
  }
  if (result.is_done) reduce(reduction, into);
  return result;
}

/// The data is reduced in the order and stages of `network_allreduce`, so that a result does not
/// depend on whether it was voted on.
bool BallotExchange::merge_between_hosts() {
  Ballot& own = ballot_of(0);
  const Payload payload = payload_.value_or(Payload());
  const Stages stages(context_, payload.dtype, payload.reduction);
  if (!stages.skips_host(context_)) own.narrow_to(merge_on_host(stages.on_host, own.data()));

  Messages outgoing(context_, Tag::ballot);
  Messages incoming(context_, Tag::ballot);
  for (const auto& [to, from, effect] : schedule_.steps) {
    outgoing.clear();
    if (to) outgoing.send(context_.member_on_rail(to->host, 0), outgoing.stage(own.bytes()));
    const Ballot* const theirs = from ? receive(incoming, from->host) : nullptr;
    if ((from && theirs == nullptr) || !outgoing.wait(gives_up_)) return false;
    if (!from) continue;
    if (effect == Schedule::Effect::replace) {
      std::memcpy(&own, theirs, theirs->size());
      continue;
    }
    Result result{.agreed = own.digests, .is_done = own.has_data};
    own.compare(*theirs, result);
    own.narrow_to(result);
    sources_ = {own.data(), theirs->data()};
    if (from->host < context_.position().host) std::swap(sources_.front(), sources_.back());
    if (!result.is_done) continue;
    reduce(effect == Schedule::Effect::complete ? stages.complete : stages.combine, own.data());
  }
  return true;
}

const BallotExchange::Ballot* BallotExchange::receive(Messages& messages, std::size_t host) const {
  while (true) {
    messages.clear();
    messages.receive(context_.member_on_rail(host, 0), sizeof(Ballot));
    const auto received = messages.wait(gives_up_);
    if (!received) return nullptr;
    const std::span bytes = received->front().bytes;
    const auto* const ballot = reinterpret_cast<const Ballot*>(bytes.data());
    if (bytes.size() != ballot->size()) throw wire::malformed("a ballot has the wrong size");
    // Other ballots are left over from votes that were given up.
    if (ballot->id == id_) return ballot;
  }
}

void BallotExchange::reduce(const Reduction& reduction, std::byte* into) const {
  if (!payload_ || payload_->bytes == 0) return;
  const kernels::DefaultRounding rounding;
  kernels::reduce(payload_->dtype, reduction,
                  {.sources = sources_, .into = {into, payload_->bytes}});
}

}  // namespace roundel
