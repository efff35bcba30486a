#include "runtime/negotiation/voter.h"

#include <sodium/crypto_shorthash.h>

#include <array>
#include <utility>

#include "controller/fusion.h"

namespace roundel {

Voter::Voter(const Job& job, Negotiator& negotiator, profiling::Recorder& recorder,
             std::function<void(const Error&)> on_error)
    : job_(job),
      negotiator_(negotiator),
      recorder_(recorder),
      on_error_(std::move(on_error)),
      ballots_(job.fabric, *job.sets.at(0), job.launch_info.rank, negotiator.vote_advice()) {}

void Voter::vote_on_requests(Vote action, const WaitCallback& on_wait) {
  std::vector<Request> requests;
  const std::optional<VoteId> id = negotiator_.begin_vote(action, requests);
  if (!id) return;
  const Clock::time_point start = Clock::now();
  digests_.clear();
  last_call_.reset();
  for (const Request& request : requests) add_digest(*request.descriptor);
  const std::span agreed = std::span(requests).first(exchange(*id, nullptr, on_wait).agreed);
  for (const Request& request : agreed) record_arrivals(request.descriptor);
  negotiator_.finish_vote(agreed.size(),
                          make_voted_batches(agreed, job_.launch_info.rank, job_.topology.size(),
                                             job_.settings.fusion_threshold),
                          Clock::now() - start);
}

BallotExchange::Result Voter::vote_on_call(VoteId id, Work& call, const WaitCallback& on_wait) {
  if (call.descriptor != last_call_) {
    digests_.clear();
    add_digest(*call.descriptor);
    last_call_ = call.descriptor;
  }
  const BallotExchange::Result result = exchange(id, &call, on_wait);
  if (result.agreed != 0) record_arrivals(call.descriptor);
  negotiator_.finish_vote(result.agreed, {}, {});
  return result;
}

/// The digest is SipHash. Its key is the fusion threshold, because each rank fuses by itself.
void Voter::add_digest(const Descriptor& descriptor) {
  const std::array<std::uint64_t, 2> key{job_.settings.fusion_threshold};
  static_assert(sizeof(key) == crypto_shorthash_KEYBYTES &&
                sizeof(Digest) == crypto_shorthash_BYTES);
  encoded_.clear();
  wire::Writer(encoded_).write(descriptor);
  crypto_shorthash(reinterpret_cast<unsigned char*>(&digests_.emplace_back()),
                   reinterpret_cast<const unsigned char*>(encoded_.data()), encoded_.size(),
                   reinterpret_cast<const unsigned char*>(key.data()));
}

BallotExchange::Result Voter::exchange(VoteId id, Work* call, const WaitCallback& on_wait) try {
  return ballots_.vote(id, digests_, call, on_wait);
} catch (...) {
  // Other ranks may be running this rank's requests already, so only an abort or a halt is safe.
  if (const Error error = current_error(); error.code() != ErrorCode::aborted) on_error_(error);
  return {};
}

void Voter::record_arrivals(const SharedDescriptor& operation) {
  if (!recorder_.is_active() || job_.fabric.network) return;
  profiling::Negotiated event{.operation = operation};
  for (Rank rank = 0; rank < job_.topology.size(); ++rank) {
    event.arrivals.push_back({.rank = rank, .time = ballots_.arrival_of(rank)});
  }
  recorder_.record(std::move(event));
}

}  // namespace roundel
