#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "net/bootstrap/rendezvous.h"

namespace roundel::net {

/// Connects the ranks through rank 0 during init, on the calling thread. If a rank fails or dies
/// before all are ready to run, the others promptly throw an error that gives the cause.
class Bootstrap : NonMovable {
 public:
  explicit Bootstrap(RendezvousOptions options);

  [[nodiscard]] const LaunchInfo& launch_info() const { return options_.launch_info; }
  [[nodiscard]] EventLoop& loop() { return loop_; }
  [[nodiscard]] Timeout timeout() const { return options_.timeout; }
  [[nodiscard]] const std::vector<PeerInfo>& ranks() const { return result_.ranks; }
  [[nodiscard]] std::uint32_t generation() const { return result_.generation; }
  /// "rank 3 (node7)"
  [[nodiscard]] std::string name(Rank rank) const;
  /// Sorts this rank's `endpoints` so that addresses which peers have already reached come first.
  [[nodiscard]] std::vector<std::string> working_first(std::vector<std::string> endpoints) const;

  /// A collective: returns every rank's string, by rank.
  std::vector<std::string> allgather(const std::string& own);
  /// Calls the wait callback, and throws if another rank has failed. Call it during any other wait.
  void check();
  /// Returns a waiter that calls `check`, and whose timeout is `extra` longer than `timeout()`.
  Waiter waiter(Duration extra) {
    return {loop_, extended(timeout(), extra), [this] { check(); }};
  }
  /// Sends `error` to the other ranks, which then throw it.
  void fail(const Error& error);
  /// A barrier that returns the control links: rank 0's to all other ranks, and theirs to rank 0.
  std::vector<Link> finish();

 private:
  /// Reads at most one message, which is all that `rank` sends for one allgather.
  void receive(Rank rank, Connection& connection);
  void receive_all();
  void send_all(const std::optional<Error>& error, const std::vector<std::string>& texts);

  EventLoop loop_;
  RendezvousOptions options_;
  RendezvousResult result_;
  std::map<Rank, std::vector<std::string>> received_;
};

}  // namespace roundel::net
