#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/wire.h"
#include "controller/messages.h"
#include "controller/vote_state.h"
#include "ops/transport/shm/segment.h"
#include "ops/work.h"
#include "runtime/init/job.h"
#include "runtime/profiling/recorder.h"

namespace roundel {

/// Puts the `VoteState` in the host's shared memory. A small tensor travels with its vote, so that
/// agreeing on it and moving it take one hop together.
///
/// Any thread may call `sync_with_coordinator`. Only the one that has the executor's turn may look
/// and vote: after another thread's vote, the paper that it had chosen might be one that others are
/// reading.
class ShmNegotiator : NonMovable {
 public:
  enum class Outcome : std::uint8_t {
    /// The coordinator must be asked.
    undecided,
    /// All ranks are about to run it on the transport.
    agreed,
    done,
  };

  ShmNegotiator(const Job& job, profiling::Recorder& recorder);

  [[nodiscard]] bool exists() const { return segment_ != nullptr; }
  /// Nothing if a vote would be in vain.
  [[nodiscard]] std::optional<VoteState> read_state() const;
  /// Waits a few milliseconds at most, and no longer than the timeout.
  Outcome vote(const VoteState& seen, Clock::time_point arrival, Work& work, Timeout timeout);
  /// The same for a burst. Returns its batches, or none if the coordinator must be asked.
  std::vector<Batch> vote(const VoteState& seen, Clock::time_point arrival,
                          std::span<const Request> requests, Timeout timeout);
  /// See `VoteState::after_coordinator`.
  void sync_with_coordinator(bool has_messages, bool is_idle);

 private:
  /// Applies a function that returns the next ballot, or nothing. Returns whether it has.
  template <typename Change>
  bool change(Change next_of);
  [[nodiscard]] VoteState vote_state() const;
  /// Writes `proposal_` on this rank's paper, and returns the room after it; null if it does not
  /// fit.
  std::byte* publish(const VoteState& seen, Clock::time_point arrival);
  /// Returns whether all ranks have voted for the same.
  bool cast_vote(const VoteState& seen, Timeout timeout);
  bool await_result(const VoteState& seen, Duration timeout);
  void record_arrivals(const VoteState& seen, const SharedDescriptor& operation);
  void combine_payloads(const VoteState& seen, Work& work, std::size_t bytes);

  /// Null if the job has no lane.
  const shm::Segment* segment_;
  profiling::Recorder& recorder_;
  Rank rank_;
  Rank ranks_;
  Duration spin_;
  std::size_t fusion_threshold_;
  /// Kept for their memory.
  wire::Bytes proposal_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel
