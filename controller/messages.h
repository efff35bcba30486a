#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/batch.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/time.h"

// What members and the coordinator say to each other. Each direction of each link keeps its order,
// and the protocol relies on that. docs/architecture.md walks through it.
namespace roundel {

/// Both state machines must be ticked at least this often.
inline constexpr Duration kLongestTick = std::chrono::milliseconds(500);
/// A rank that has not been heard for this long is probably not running, if not yet frozen.
inline constexpr Duration kSilence = 5 * kLongestTick / 2;

/// Shows that this rank's process runs.
struct Heartbeat {};

/// This rank is ready for an operation.
struct Request {
  OperationId id{};
  SharedDescriptor descriptor;
  /// For how long it has been ready, in the vote lane or at a relay. Only the timeline and the
  /// report care.
  Duration age{};
};

/// A thread has been waiting for this operation for a while.
struct Blocked {
  OperationId id{};
};

/// This rank gives up on an operation. It is too late if the operation is committed.
struct Withdrawal {
  OperationId id{};
  std::string reason;
};

/// Sent both ways: everything in flight fails, and so does everything else until a reset.
struct Abort {
  Error error;
};

/// Answers an abort: this rank has stopped using the transport, and its next requests are new ones.
struct AbortAck {};

/// This rank wants to shut down.
struct Leave {};

/// Answers a dismissal: this rank has run its last batch, so the end of its link harms nobody.
struct Goodbye {};

/// Sent both ways: the job is over.
struct Halt {
  Error error;
};

/// Sent both ways beside the heartbeats: how many messages have come through the relay. Only the
/// routes see it.
struct Receipt {
  std::uint64_t count = 0;
};

/// This rank's link to its relay, or to a rank that it relays for, has ended. Only the routes see
/// it.
struct Cut {};

/// From a member to the coordinator.
using RankMessage = std::variant<Request, Heartbeat, Blocked, Withdrawal, Abort, AbortAck, Leave,
                                 Goodbye, Halt, Receipt, Cut>;

/// The coordinator's heartbeat.
struct CoordinatorHeartbeat {
  std::vector<Rank> silent;
};

/// One operation has failed.
struct Rejection {
  OperationId id{};
  Error error;
};

/// All ranks have asked to add or remove this set. It is spelled out because a rank that has just
/// aborted has forgotten its request, yet must keep its registry in step.
struct SetChange {
  OperationId id{};
  Kind kind{};
  std::vector<Rank> ranks;
};

/// All ranks have asked for a reset.
struct Resume {
  OperationId id{};
};

/// All members have joined.
struct JoinResponse {
  OperationId id{};
  Rank last = 0;
};

/// No more batches follow, because this rank or the coordinator's has asked to leave.
struct Dismissal {
  Error error;
};

/// This rank is to do without its relay. Both ends send again what may be stuck there. Only the
/// routes see it.
struct Bypass {
  /// How many of this rank's reports have arrived.
  std::uint64_t heard = 0;
  /// The number of the decision that follows, which this rank may have had already.
  std::uint64_t next = 0;
};

/// From the coordinator to a member. A `Batch` is a commit.
using CoordinatorMessage = std::variant<Batch, CoordinatorHeartbeat, Rejection, SetChange, Abort,
                                        Resume, JoinResponse, Dismissal, Halt, Receipt, Bypass>;

struct Envelope {
  Rank to = 0;
  CoordinatorMessage decision;
};

}  // namespace roundel
