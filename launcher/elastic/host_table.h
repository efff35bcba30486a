#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

#include "launcher/cli/options.h"
#include "launcher/common/protocol.h"

namespace roundel::launcher {

/// A host that an elastic job may use, or has used.
struct Site {
  /// It has no slots while it is not listed.
  Host host;
  /// While the job has an agent there: its number, when it was called, and its answer.
  std::optional<std::size_t> agent;
  Duration called_at{};
  std::optional<Ready> ready;
  /// The slots that are taken, by worker.
  std::map<WorkerId, Rank> workers;

  int failures = 0;
  /// Until then it gets no new workers.
  Duration barred_until{};

  [[nodiscard]] std::vector<Rank> free_slots() const;
  /// After a failure: bars it, for twice as long as the last time. Failures that come while it is
  /// barred count as the same one. Returns what that means for it, in words.
  std::string bar(Duration now, const std::optional<Cooldown>& cooldown);
};

/// In the order in which they were first listed. None is forgotten, so that a ban lasts.
class Sites {
 public:
  void list(const Hosts& hosts);
  [[nodiscard]] Rank listed_slots() const;

  auto begin() { return sites_.begin(); }
  auto end() { return sites_.end(); }
  /// Nothing if that agent has been dismissed.
  Site* with_agent(std::size_t agent);

 private:
  std::list<Site> sites_;
};

}  // namespace roundel::launcher
