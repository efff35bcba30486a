#pragma once

#include <set>
#include <utility>

#include "net/connection.h"

namespace roundel::net {

/// Connections to other ranks that remember which of them have input, so that reading them costs
/// time for each message and not for each rank. Only the thread of their event loop may use them.
class RankConnections : NonMovable {
 public:
  void add(Rank rank, Connection connection) {
    all_.emplace(rank, std::move(connection));
    readable_.insert(rank);
  }

  [[nodiscard]] const Connections& all() const { return all_; }
  Connections release() { return std::exchange(all_, {}); }

  /// Calls `read(rank, connection)` for each that the event loop has found readable since.
  template <typename Read>
  void for_each_readable(Read read) {
    while (!readable_.empty()) {
      const Rank rank = readable_.extract(readable_.begin()).value();
      Connection& connection = all_.at(rank);
      read(rank, connection);
      connection.socket().watch_readable([this, rank] { readable_.insert(rank); });
    }
  }

 private:
  Connections all_;
  std::set<Rank> readable_;
};

}  // namespace roundel::net
