#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "net/bootstrap/rendezvous.h"

namespace roundel::net {

/// Connects the ranks during init, on the calling thread. If a rank fails or dies before all are
/// ready to run, the others promptly throw an error that gives the cause.
///
/// Every rank has a connection to rank 0, which carries what concerns that rank alone. What all
/// ranks need goes down a tree, so no rank sends it more than `kFanOut` times.
class Bootstrap : NonMovable {
 public:
  static constexpr Rank kFanOut = 32;

  explicit Bootstrap(RendezvousOptions options);

  [[nodiscard]] const LaunchInfo& launch_info() const { return options_.launch_info; }
  [[nodiscard]] EventLoop& loop() { return loop_; }
  [[nodiscard]] Timeout timeout() const { return options_.timeout; }
  [[nodiscard]] std::uint32_t generation() const { return result_.welcome.generation; }
  /// What each rank has told about itself. Only rank 0 has this.
  [[nodiscard]] const std::vector<PeerInfo>& peers() const { return result_.peers; }
  /// The host of each rank. Distinct machines with the same name, such as containers, are called
  /// "name", "name#2" and so on.
  [[nodiscard]] const std::vector<std::string>& hosts() const { return hosts_; }
  /// "rank 3 (node7)"
  [[nodiscard]] std::string name(Rank rank) const;
  /// The bytes that this rank has sent since the rendezvous.
  [[nodiscard]] std::size_t bytes_sent() const { return bytes_sent_; }

  struct Listener {
    File socket;
    /// Separated by commas, best first.
    std::string addresses;
  };
  /// Opens a TCP port that the other ranks can reach.
  [[nodiscard]] Listener listen() const;

  // These are collectives.
  /// Returns every rank's text on rank 0, and nothing on the others.
  std::vector<std::string> gather(const std::string& own);
  /// Rank 0 passes a text for each rank. Returns this rank's.
  std::string scatter(const std::vector<std::string>& texts);
  /// Returns rank 0's text.
  std::string broadcast(std::string text);
  /// Returns the text that `source` has passed.
  std::string fetch(Rank source, const std::string& own);
  /// A barrier that returns the control links: rank 0's to all other ranks, and theirs to rank 0.
  std::vector<Link> finish();

  /// Calls the wait callback, and throws if another rank has failed. Call it during any other wait.
  void check();
  /// Returns a waiter that checks likewise, and whose timeout is `extra` longer than `timeout()`.
  Waiter waiter(Duration extra) {
    return {loop_, extended(timeout(), extra), [this] { read_messages(); }};
  }
  /// Sends `error` to the other ranks, which then throw it.
  void fail(const Error& error);

 private:
  void connect_tree();
  void share_hosts();
  void read_messages();
  /// Waits for the next message from rank 0, or on rank 0 from `rank`.
  std::string receive(Rank rank, Waiter& waiter);
  [[nodiscard]] Waiter waiter_for_message();
  void send(const Connection& connection, const std::optional<Error>& error, std::string text);
  [[nodiscard]] Error missing(Rank rank) const;

  EventLoop loop_;
  RendezvousOptions options_;
  RankConnections connections_;
  RendezvousResult result_;
  std::map<Rank, std::deque<std::string>> received_;
  /// This rank's parent and children in the tree, except for rank 0 and its children.
  Connections tree_;
  std::vector<std::string> hosts_;
  std::size_t bytes_sent_ = 0;
};

}  // namespace roundel::net
