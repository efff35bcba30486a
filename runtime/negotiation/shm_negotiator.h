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

/// Runs the votes that `VoteState` describes in the host's shared memory. A small tensor is
/// published along with its descriptor, so that one round both agrees on the operation and moves
/// its data.
///
/// Any thread may call `sync_with_coordinator`. Only the thread that has reserved the executor may
/// read the state and vote. Otherwise a vote by another thread could flip the parity, and this
/// thread would overwrite a proposal that other ranks are reading.
class ShmNegotiator : NonMovable {
 public:
  enum class Outcome : std::uint8_t {
    /// The request must go to the coordinator.
    undecided,
    /// All ranks have agreed, and must now run the operation.
    agreed,
    done,
  };

  ShmNegotiator(const Job& job, profiling::Recorder& recorder);

  [[nodiscard]] bool exists() const { return segment_ != nullptr; }
  /// Returns nothing while voting is disabled.
  [[nodiscard]] std::optional<VoteState> read_state() const;
  /// Votes on one blocking call. Waits a few milliseconds at most, and never past the timeout.
  Outcome vote(const VoteState& seen, Clock::time_point arrival, Work& work, Timeout timeout);
  /// Votes on a burst. Returns its batches, or none if the requests must go to the coordinator.
  std::vector<Batch> vote(const VoteState& seen, Clock::time_point arrival,
                          std::span<const Request> requests, Timeout timeout);
  /// See `VoteState::after_coordinator`.
  void sync_with_coordinator(bool has_messages, bool is_idle);

 private:
  /// Atomically replaces the state by `next_of(state)`. Returns false if that gives nothing.
  template <typename Change>
  bool change(Change next_of);
  [[nodiscard]] VoteState vote_state() const;
  /// Copies `proposal_` to this rank's slot. Returns the space after it, or null if it does not
  /// fit.
  std::byte* publish(const VoteState& seen, Clock::time_point arrival);
  /// Returns whether all ranks have voted for the same.
  bool cast_vote(const VoteState& seen, Timeout timeout);
  bool await_result(const VoteState& seen, Duration timeout);
  void record_arrivals(const VoteState& seen, const SharedDescriptor& operation);
  void combine_payloads(const VoteState& seen, Work& work, std::size_t bytes);

  /// Null if the job does not negotiate through shared memory.
  const shm::Segment* segment_;
  profiling::Recorder& recorder_;
  Rank rank_;
  Rank ranks_;
  Duration spin_;
  std::size_t fusion_threshold_;
  /// Scratch space, kept to reuse its allocations.
  wire::Bytes proposal_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel
