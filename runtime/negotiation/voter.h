#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/wire.h"
#include "ops/collectives/vote.h"
#include "runtime/negotiation/negotiator.h"

namespace roundel {

/// Takes this rank through votes: it fills the ballot, has it exchanged, and
/// reports the result to the negotiator. See controller/vote_terms.h.
///
/// Only the thread that performs the executor's actions, or has reserved it, may vote.
class Voter : NonMovable {
 public:
  /// `on_error` is called if a transport fails for a reason other than an abort.
  Voter(const Job& job, Negotiator& negotiator, profiling::Recorder& recorder,
        std::function<void(const Error&)> on_error);

  void vote_on_requests(Vote action, const WaitCallback& on_wait);
  /// Runs the vote that `Negotiator::begin_vote_on_call` has begun. If nothing is agreed, the
  /// caller must submit it.
  BallotExchange::Result vote_on_call(VoteId id, Work& call, const WaitCallback& on_wait);

 private:
  void add_digest(const Descriptor& descriptor);
  BallotExchange::Result exchange(VoteId id, Work* call, const WaitCallback& on_wait);
  void record_arrivals(const SharedDescriptor& operation);

  const Job& job_;
  Negotiator& negotiator_;
  profiling::Recorder& recorder_;
  std::function<void(const Error&)> on_error_;
  BallotExchange ballots_;
  /// Scratch space, kept to reuse its allocations.
  wire::Bytes encoded_;
  std::vector<Digest> digests_;
  /// The call whose digest `digests_` still holds, if any.
  SharedDescriptor last_call_;
};

}  // namespace roundel
