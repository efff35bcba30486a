#pragma once

#include <cstdint>
#include <optional>

#include "controller/messages.h"

// Votes let the ranks agree without the coordinator, on operations in which all of them take part.
//
// In a vote, each rank's ballot lists digests of the requests that it has made. The longest common
// start of all ballots is agreed, and runs at once. A vote needs every rank's ballot, so all ranks
// that finish it get the same result. Votes are numbered within a term, which the coordinator
// begins and ends. Everything else goes to the coordinator, which remains the only source of
// errors.
//
// Four rules keep voted and coordinated operations in one order on every rank:
//
// 1. A rank votes only while it has no request at the coordinator and no batch left to run, and
//    sends no request during the vote. So when the last ballot is cast, no other operation is
//    pending anywhere.
// 2. A rank exits the term if a vote agrees on nothing, if it sends the coordinator a request that
//    others might vote on, or if a request of its own has failed. The last keeps a late rank from
//    skipping an error that it has yet to receive. The first exit ends the term for all.
// 3. A rank that has cast its ballot cannot take it back, since another rank may finish the vote
//    with it. It gives up only on proof that nobody will: a rank has exited before that vote. A
//    rank that tires of waiting has the coordinator ask all others to exit.
// 4. A term begins only after a batch that all ranks have requested, so none is still in an old
//    vote, and only if the coordinator holds no request or error.
namespace roundel {

/// The term that is open when a job starts.
inline constexpr std::uint32_t kFirstTerm = 1;

inline bool may_be_voted_on(const Descriptor& descriptor) {
  return has_all_ranks(descriptor.set) && descriptor.device == Device::cpu &&
         is_collective(descriptor.kind) && !descriptor.is_plan;
}

/// The coordinator's side of the terms. Each method returns the message for all ranks, if any.
class VoteTerms {
 public:
  std::optional<TermEnd> on_exit(const VoteExit& exit);
  std::optional<VoteRecall> on_recall(const VoteRecall& recall);
  /// Called when rule 4 allows a new term.
  std::optional<TermBegin> on_idle();
  /// An abort ends the term on every rank, with no further message.
  void on_abort() { is_open_ = false; }

 private:
  std::uint32_t term_ = kFirstTerm;
  bool is_open_ = true;
  bool is_recalled_ = false;
  /// While terms end without any agreement, ever more chances to begin one are skipped. That has no
  /// limit, because each such term may leave a ballot unread at a rank that never votes.
  std::int64_t backoff_ = 0;
  std::int64_t skips_left_ = 0;
};

}  // namespace roundel
