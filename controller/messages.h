#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/batch.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/gpu_progress.h"
#include "base/time.h"

// The messages between each rank and the coordinator. The protocol relies on every link delivering
// in order. docs/internals/architecture.md walks through it.

namespace roundel {

/// The coordinator and every client must be ticked at least this often.
inline constexpr Duration kMaxTickPeriod = std::chrono::milliseconds(500);
/// A rank that is silent for this long is probably stopped. It only counts as frozen after the peer
/// timeout.
inline constexpr Duration kSilence = 5 * kMaxTickPeriod / 2;

// In both directions.

/// Fails everything in flight, and every later operation until a reset.
struct Abort {
  Error error;
  static auto fields(auto& self) { return std::tie(self.error); }
};

/// Ends the job for good.
struct Halt {
  Error error;
  static auto fields(auto& self) { return std::tie(self.error); }
};

/// Counts the messages that have arrived through a relay. It goes out with each heartbeat, and only
/// controller/relay sees it.
struct RelayAck {
  std::uint64_t count = 0;
  static auto fields(auto& self) { return std::tie(self.count); }
};

/// From a rank: it cannot wait any longer for a vote of this term. From the coordinator: every rank
/// must exit the term as soon as it is not in a vote.
struct VoteRecall {
  std::uint32_t term = 0;
  static auto fields(auto& self) { return std::tie(self.term); }
};

// From a rank to the coordinator.

/// The rank is ready for an operation. It has no `fields`, since the codec caches its descriptor.
struct Request {
  OperationId id{};
  SharedDescriptor descriptor;
  /// How long the request has already waited, in a vote or at a relay. Only profiling uses it.
  Duration age{};
};

struct Heartbeat {};

/// A thread has been waiting for this operation for a while. Deadlock detection starts from this.
struct Blocked {
  OperationId id{};
  static auto fields(auto& self) { return std::tie(self.id); }
};

/// The rank's timeout for an operation is about to pass.
struct NearTimeout {
  OperationId id{};
  static auto fields(auto& self) { return std::tie(self.id); }
};

/// The rank gives up on an operation. This has no effect once the operation is committed.
struct Cancel {
  OperationId id{};
  std::string reason;
  static auto fields(auto& self) { return std::tie(self.id, self.reason); }
};

/// The rank has stopped using its transports after an abort. Requests that follow are new ones.
struct AbortAck {};

struct ShutdownRequest {};

/// The rank has run its last batch, so the end of its connection is no failure.
struct ShutdownAck {};

/// A link within the rank's relay group has closed. Only controller/relay sees this.
struct RelayLinkLost {};

/// The rank has seen all earlier votes of the term agree, and knows that no later vote will.
struct VoteExit {
  VoteId next;
  static auto fields(auto& self) { return std::tie(self.next); }
};

/// The rank's network transport cannot reach `peer`.
struct LinkLost {
  Rank peer = 0;
  std::string symptom;
  static auto fields(auto& self) { return std::tie(self.peer, self.symptom); }
};

/// The rank has destroyed its end of a group.
struct GroupExit {
  SetId group{};
  static auto fields(auto& self) { return std::tie(self.group); }
};

/// The coordinator's deadlines must leave the group's operations at least this long.
struct GroupDeadline {
  SetId group{};
  std::uint32_t seconds = 0;
  static auto fields(auto& self) { return std::tie(self.group, self.seconds); }
};

using RankMessage =
    std::variant<Request, Heartbeat, Blocked, Cancel, Abort, AbortAck, ShutdownRequest, ShutdownAck,
                 Halt, RelayAck, RelayLinkLost, GpuProgress, VoteExit, VoteRecall, LinkLost,
                 NearTimeout, GroupExit, GroupDeadline>;

// From the coordinator to a rank. Sending a `Batch` commits its operations.

struct CoordinatorHeartbeat {
  /// The ranks that the coordinator has not heard from for `kSilence`.
  std::vector<Rank> silent;
  /// The ranks that have reported `GpuProgress::is_stuck`.
  std::vector<Rank> stuck;
  static auto fields(auto& self) { return std::tie(self.silent, self.stuck); }
};

/// One operation has failed.
struct Rejection {
  OperationId id{};
  Error error;
  static auto fields(auto& self) { return std::tie(self.id, self.error); }
};

/// All ranks have asked to add or remove a process set. The message repeats the request, because a
/// rank that has just aborted has dropped its own, and must still update its registry.
struct SetChange {
  OperationId id{};
  Kind kind{};
  std::vector<Rank> ranks;
  static auto fields(auto& self) { return std::tie(self.id, self.kind, self.ranks); }
};

/// All members have asked for a group.
struct GroupAdded {
  OperationId id{};
  SetId group{};
  std::vector<Rank> ranks;
  static auto fields(auto& self) { return std::tie(self.id, self.group, self.ranks); }
};

/// All members have destroyed a group. They get this between the same two batches, and so can close
/// its communicators.
struct GroupRemoved {
  SetId group{};
  std::vector<Rank> ranks;
  static auto fields(auto& self) { return std::tie(self.group, self.ranks); }
};

/// All ranks have asked for a reset.
struct ResetResponse {
  OperationId id{};
  static auto fields(auto& self) { return std::tie(self.id); }
};

/// All members have called join.
struct JoinResponse {
  OperationId id{};
  Rank last = 0;
  static auto fields(auto& self) { return std::tie(self.id, self.last); }
};

/// No more batches follow, because this rank or rank 0 has asked to shut down.
struct ShutdownNotice {
  Error error;
  static auto fields(auto& self) { return std::tie(self.error); }
};

/// The rank must stop using its relay. Both ends then resend the messages that may be stuck there.
/// Only controller/relay sees this.
struct Bypass {
  /// How many of the rank's messages have reached the coordinator.
  std::uint64_t received = 0;
  /// The sequence number of the coordinator's next message, which the rank may already have.
  std::uint64_t next = 0;
  static auto fields(auto& self) { return std::tie(self.received, self.next); }
};

struct TermBegin {
  std::uint32_t term = 0;
  static auto fields(auto& self) { return std::tie(self.term); }
};

/// Repeats the term's first `VoteExit`.
struct TermEnd {
  VoteId next;
  static auto fields(auto& self) { return std::tie(self.next); }
};

using CoordinatorMessage =
    std::variant<Batch, CoordinatorHeartbeat, Rejection, SetChange, Abort, ResetResponse,
                 JoinResponse, ShutdownNotice, Halt, RelayAck, Bypass, TermBegin, TermEnd,
                 VoteRecall, GroupAdded, GroupRemoved>;

struct Envelope {
  Rank to = 0;
  CoordinatorMessage message;
};

}  // namespace roundel
