#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "net/bootstrap/rendezvous.h"
#include "net/socket.h"

namespace roundel::net {

/// The ranks of a job, from their rendezvous until they are all ready to run. If one of them fails
/// or dies meanwhile, the others hear of it at once, and why.
class Bootstrap : NonMovable {
 public:
  explicit Bootstrap(Attendance attendance);

  [[nodiscard]] const LaunchInfo& launch_info() const { return attendance_.launch_info; }
  [[nodiscard]] EventLoop& loop() { return loop_; }
  [[nodiscard]] Timeout timeout() const { return attendance_.timeout; }
  [[nodiscard]] const std::vector<PeerInfo>& ranks() const { return assembly_.ranks; }
  [[nodiscard]] std::uint32_t generation() const { return assembly_.generation; }
  /// "rank 3 (node7)"
  [[nodiscard]] std::string name(Rank rank) const;
  /// This rank's own addresses on its connections to the others, which are known to work.
  [[nodiscard]] std::vector<Address> proven_addresses() const;

  /// All ranks call it, and each gets what all have given.
  std::vector<std::string> allgather(const std::string& own);
  /// For waits of the caller's own. Throws if another rank has failed, or the pulse does.
  void check();
  /// Tells the others that this rank is giving up.
  void fail(const Error& error);
  /// Waits until all ranks are ready. Rank 0 gets a link to every other, and those one to rank 0.
  std::vector<Link> finish();

 private:
  /// Reads what has come from `rank`, which is at most one message for each pool.
  void hear(Rank rank, Connection& line);
  void await_all();
  void tell_all(const std::optional<Error>& error, const std::vector<std::string>& texts);

  EventLoop loop_;
  Attendance attendance_;
  Assembly assembly_;
  std::map<Rank, std::vector<std::string>> heard_;
};

}  // namespace roundel::net
