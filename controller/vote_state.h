#pragma once

#include <cstdint>
#include <optional>

#include "base/descriptor.h"

namespace roundel {

/// The state of the vote lane, by which the ranks of a host agree on operations of the global
/// set without the coordinator: one blocking call, or the burst that a rank has begun to wait for.
/// They share one of these, and change it atomically.
///
/// Each rank shows its descriptors and votes. The last vote seals the round, and if all have shown
/// the same, the operations are agreed. Otherwise, or if anyone closes the round first, the voters
/// ask the coordinator as if nothing had happened, so it remains the only source of errors.
///
/// Three rules keep the two lanes in one order:
///
///  1. A rank looks at the ballot, then finds that it has nothing else unanswered or queued, and
///     then votes in the round that it saw. From the look until it has acted on the outcome, it
///     runs nothing else.
///  2. The coordinator closes the round before it sends any decision. So an operation that a rank
///     submits after the check is either behind the sealed one on every rank, or prevents the seal.
///  3. The coordinator bars the lane while it has anything on its books. Votes would be in vain,
///     and would let a late rank pass by an error that it has yet to collect.
struct VoteState {
  enum class Result : std::uint8_t { open, completed, closed };

  std::uint32_t round = 0;
  std::uint16_t votes = 0;
  /// Changes at each seal, which needs every rank's vote. So no rank can miss a change.
  std::uint8_t parity = 0;
  bool disabled = false;

  /// Nothing if the round that the voter has seen is over.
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

  /// What has become of the round in which a rank has voted.
  [[nodiscard]] Result result_of(const VoteState& seen) const {
    if (parity != seen.parity) return Result::completed;
    return round == seen.round ? Result::open : Result::closed;
  }

  /// As the coordinator leaves it, just before it sends its decisions, if it has any.
  [[nodiscard]] VoteState after_coordinator(bool has_messages, bool is_idle) const {
    VoteState next = has_messages || (!is_idle && !disabled) ? closed() : *this;
    next.disabled = !is_idle;
    return next;
  }

  bool operator==(const VoteState&) const = default;
};

inline bool may_be_voted_on(const Descriptor& descriptor) {
  return descriptor.set == SetId::world && descriptor.device == Device::cpu &&
         is_collective(descriptor.kind);
}

}  // namespace roundel
