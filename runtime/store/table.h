#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/limits.h"
#include "runtime/store/protocol.h"

namespace roundel::store {

using SharedValue = std::shared_ptr<const Value>;

/// The store's contents. Commands take effect one at a time, which is what makes each atomic.
/// A pure state machine. Not thread-safe.
class Table {
 public:
  struct Answer {
    Rank to = 0;
    Reply reply;
    /// In place of `reply.value`, so that no waiter costs a copy. May be null.
    SharedValue value;
  };

  explicit Table(std::size_t capacity = limits::kStoreBytes) : capacity_(capacity) {}

  /// Returns the reply to this command, unless it is a `get` that has to wait, and the replies to
  /// the waiting `get`s that it satisfies. A command that is refused changes nothing.
  std::vector<Answer> apply(Rank from, Command command);
  /// Answers every waiting `get` with `error`.
  std::vector<Answer> fail_waiting(const Error& error);
  [[nodiscard]] std::set<Rank> waiting_ranks() const;

 private:
  struct Waiter {
    Rank rank;
    std::uint64_t id;
  };

  Answer change(Rank from, Command& command);
  [[nodiscard]] Value sum(const std::string& key, Value delta) const;
  void put(const std::string& key, SharedValue value);
  bool erase(const std::string& key);
  [[nodiscard]] SharedValue find(const std::string& key) const;

  std::size_t capacity_;
  std::size_t used_ = 0;
  std::unordered_map<std::string, SharedValue> values_;
  std::multimap<std::string, Waiter> waiters_;
};

}  // namespace roundel::store
