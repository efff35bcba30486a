#pragma once

#include <cstdint>
#include <optional>

#include "base/descriptor.h"

namespace roundel {

/// The shared state of shared-memory negotiation, by which the ranks of a one-host job agree on
/// operations of the global set without the coordinator. The subject of a vote is one blocking
/// call, or the burst that a rank has begun to wait for. The ranks update this state atomically.
///
/// Each rank publishes its descriptors and then votes. The last vote completes the round. If all
/// ranks published the same descriptors, the operations are agreed. If they did not, or if anyone
/// closes the round first, the voters send their requests to the coordinator as usual. So the
/// coordinator remains the only source of errors.
///
/// Three rules keep voted and coordinated operations in the same order on every rank:
///
/// 1. A rank reads the state, checks that it has no other operation pending or queued, and votes in
///    the round that it read. It runs nothing else from the read until it has acted on the result.
/// 2. The coordinator closes the round before it sends any message. So an operation that a rank
///    submits after that check either follows the voted one on every rank, or cancels the round.
/// 3. The coordinator disables voting while any request or error is pending. Such a vote would
///    mostly fail, and could let a late rank skip an error that it has yet to receive.
struct VoteState {
  enum class Result : std::uint8_t { open, completed, closed };

  std::uint32_t round = 0;
  std::uint16_t votes = 0;
  /// Flips each time a round completes. That takes every rank's vote, so no rank can miss a flip.
  std::uint8_t parity = 0;
  bool disabled = false;

  /// Returns the state after one more vote, or nothing if the round in `seen` is over.
  [[nodiscard]] std::optional<VoteState> with_vote(const VoteState& seen, Rank ranks) const {
    if (disabled || round != seen.round) return std::nullopt;
    VoteState next = *this;
    if (++next.votes < ranks) return next;
    next.parity ^= 1U;
    return next.closed();
  }

  [[nodiscard]] VoteState closed() const {
    return {.round = round + 1, .votes = 0, .parity = parity, .disabled = disabled};
  }

  /// Returns the result of the round in `seen`, in which this rank has voted.
  [[nodiscard]] Result result_of(const VoteState& seen) const {
    if (parity != seen.parity) return Result::completed;
    return round == seen.round ? Result::open : Result::closed;
  }

  /// Applies rules 2 and 3. The coordinator does so just before it sends its messages.
  [[nodiscard]] VoteState after_coordinator(bool has_messages, bool is_idle) const {
    VoteState next = has_messages || (!is_idle && !disabled) ? closed() : *this;
    next.disabled = !is_idle;
    return next;
  }

  bool operator==(const VoteState&) const = default;
};

inline bool may_be_voted_on(const Descriptor& descriptor) {
  return descriptor.set == SetId::world && descriptor.device == Device::cpu &&
         is_collective(descriptor.kind) && !descriptor.is_plan;
}

}  // namespace roundel
