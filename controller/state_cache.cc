#include "controller/state_cache.h"

#include "base/wire.h"

namespace roundel {
namespace {

constexpr Duration kMaxAge = 2 * StateCache::kLeadTime;
/// Every waiting rank gets the error, so it must stay short.
constexpr std::size_t kStatesShown = 4;

}  // namespace

void StateCache::refresh(std::span<const Rank> ranks, Duration since, Duration now) {
  if (!ask_) return;
  for (const Rank rank : ranks) {
    if (find(rank, since, now - kLeadTime) == nullptr && asked_at_.emplace(rank, now).second) {
      ask_(rank);
    }
  }
}

bool StateCache::is_idle(Rank rank, Duration since, Duration now) const {
  const RankState* const state = find(rank, since, now - kMaxAge);
  return !ask_ || (state != nullptr && !state->has_active_thread);
}

std::string StateCache::describe(std::span<const Rank> ranks, Duration since, Duration now) const {
  std::map<Rank, RankState> states;
  for (const Rank rank : ranks) {
    if (const RankState* const state = find(rank, since, now - kMaxAge)) states[rank] = *state;
  }
  return describe_states(topology_, states, kStatesShown);
}

Error StateCache::explain(const Error& error, Duration since, Duration now) const {
  return {error.code(), concat(error.what(), describe(error.ranks(), since, now)), error.ranks()};
}

void StateCache::record(Rank rank, RankState state, Duration now) {
  const auto question = asked_at_.extract(rank);
  if (!question) throw wire::malformed("a rank has sent its state without being asked");
  answers_[rank] = {.state = std::move(state), .asked_at = question.mapped(), .received_at = now};
}

const RankState* StateCache::find(Rank rank, Duration since, Duration oldest) const {
  const auto found = answers_.find(rank);
  if (found == answers_.end()) return nullptr;
  const Answer& answer = found->second;
  return answer.asked_at >= since && answer.received_at >= oldest ? &answer.state : nullptr;
}

}  // namespace roundel
