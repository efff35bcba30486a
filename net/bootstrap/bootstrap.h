#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "net/bootstrap/rendezvous.h"
#include "net/socket.h"

namespace roundel::net {

/// Connects the ranks through rank 0, from the rendezvous until all are ready to run. If a rank
/// fails or dies meanwhile, the others promptly throw an error that gives the cause. Only the
/// thread that calls init uses it.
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
  /// The local addresses of this rank's bootstrap connections, which peers are known to reach.
  [[nodiscard]] std::vector<Address> local_addresses() const;

  /// A collective: returns every rank's string, by rank.
  std::vector<std::string> allgather(const std::string& own);
  /// Calls the wait callback, and throws if another rank has failed. Call it during any other wait.
  void check();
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
