#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <tuple>
#include <vector>

namespace roundel {

/// A process's number in the whole job. Ranks are not renumbered within a process set.
using Rank = std::int32_t;

inline constexpr Rank kCoordinatorRank = 0;

/// Identifies an operation within one rank. The C API's handles are these ids.
enum class OperationId : std::uint64_t {};

/// Names a process set or a group on the wire. Unlike the ids that users see, it is never reused.
/// Its two low bits say what kind of set it is, so that a descriptor can be routed without a
/// lookup.
enum class SetId : std::uint32_t { world = 0 };

struct SetTraits {
  bool is_group = false;
  bool has_all_ranks = false;
};

constexpr SetId make_set_id(std::uint32_t serial, SetTraits traits) {
  return SetId{serial << 2U | (traits.is_group ? 2U : 0U) | (traits.has_all_ranks ? 0U : 1U)};
}

/// A group is a process set whose collectives match, and run, in the order of their calls.
constexpr bool is_group(SetId id) {
  return (static_cast<std::uint32_t>(id) & 2U) != 0;
}

constexpr bool has_all_ranks(SetId id) {
  return (static_cast<std::uint32_t>(id) & 1U) == 0;
}

/// Identifies a plan on all its members. It is the number of the batch that created the plan.
enum class PlanId : std::uint32_t {};

/// Identifies a vote on all ranks. See controller/vote_terms.h.
struct VoteId {
  std::uint32_t term = 0;
  std::uint64_t index = 0;

  static auto fields(auto& self) { return std::tie(self.term, self.index); }
  bool operator==(const VoteId&) const = default;
};

/// What a rank that is in a vote should do.
enum class VoteAdvice : std::uint8_t {
  wait,
  /// Other requests are waiting behind the vote, or a rank is late.
  end_if_possible,
  /// No rank will finish the vote with an agreement.
  give_up,
};

/// Returns 0, 1, ..., size - 1.
inline std::vector<Rank> ranks_below(Rank size) {
  std::vector<Rank> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace roundel
