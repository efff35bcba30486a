#include "controller/vote_terms.h"

#include <utility>

namespace roundel {
std::optional<TermEnd> VoteTerms::on_exit(const VoteExit& exit) {
  if (exit.next.term != term_ || !std::exchange(is_open_, false)) return std::nullopt;
  const bool has_agreed = exit.next.index > 0;
  skips_left_ = has_agreed ? 0 : backoff_;
  backoff_ = has_agreed ? 0 : backoff_ + backoff_ / 4 + 1;
  return TermEnd{exit.next};
}

std::optional<VoteRecall> VoteTerms::on_recall(const VoteRecall& recall) {
  if (recall.term != term_ || !is_open_ || std::exchange(is_recalled_, true)) return std::nullopt;
  return recall;
}

std::optional<TermBegin> VoteTerms::on_idle() {
  if (is_open_ || skips_left_-- > 0) return std::nullopt;
  skips_left_ = 0;
  is_open_ = true;
  is_recalled_ = false;
  return TermBegin{++term_};
}

}  // namespace roundel
