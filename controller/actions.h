#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "base/batch.h"
#include "base/error.h"

// What a `ControllerClient` asks the engine to do.
namespace roundel {

/// Completes an operation that has no data left to move.
struct Finish {
  OperationId id{};
  /// The result: a new process set's public id, whether a reset undid an abort, or the rank that
  /// joined last.
  std::int32_t value = 0;
};

struct Fail {
  std::vector<OperationId> ids;
  Error error;
};

/// Fails all earlier batches, running or queued. This is the only action that skips the queue.
struct Interrupt {
  Error error;
};

/// Asks the engine to call `ControllerClient::drained` once all earlier actions are done.
enum class Drain : std::uint8_t { after_abort, after_shutdown };

/// Asks the engine to vote on what `ControllerClient::begin_vote` then returns.
struct Vote {
  /// Batches may be queued behind an action whose term has ended, so it must not start a later
  /// vote.
  std::uint32_t term = 0;
};

/// Frees what the GPU holds for a group that all members have destroyed.
struct CloseGroup {
  SetId group{};
  std::vector<Rank> ranks;
};

/// Actions run in order. Each submitted operation appears in exactly one `Batch`, `Finish` or
/// `Fail`.
using Action = std::variant<Batch, Finish, Fail, Interrupt, Drain, Vote, CloseGroup>;

}  // namespace roundel
