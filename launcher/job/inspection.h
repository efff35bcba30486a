#pragma once

#include <sys/types.h>

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/common/protocol.h"
#include "net/connection.h"
#include "process_sets/rank_state.h"

// `roundelrun --inspect`, which prints what the ranks of a running job are doing.
namespace roundel::launcher {

/// Collects the answers of the workers that were running when they were asked.
class InspectionRound {
 public:
  InspectionRound(const std::vector<WorkerId>& workers, Duration now);

  void record(const InspectionAnswer& answer);
  /// Whether all workers have answered, or have had their time.
  [[nodiscard]] bool is_over(Duration now) const;
  /// Returns whole lines. The topology has the host of each worker.
  [[nodiscard]] std::string describe(const Topology& topology) const;

 private:
  std::vector<WorkerId> silent_;
  Duration deadline_;
  std::map<WorkerId, RankState> states_;
  std::string missing_calls_;
  std::string report_;
};

/// The launcher's end. It accepts only processes of the same user, and never blocks.
class InspectionServer {
 public:
  explicit InspectionServer(net::EventLoop& loop);

  /// Accepts new clients, and goes on sending. Returns whether a client waits for an answer.
  bool advance();
  /// Answers all clients that wait.
  void answer(const std::string& text);

 private:
  struct Client {
    net::WatchedFile socket;
    std::optional<std::string> unsent;
  };

  /// Returns whether the client has had all of its answer, or has gone.
  static bool send_more(Client& client);

  net::EventLoop& loop_;
  net::WatchedFile listener_;
  std::list<Client> clients_;
};

/// Asks the launcher with this process id. Throws if there is none, or it does not answer.
std::string inspect_job(pid_t launcher);

}  // namespace roundel::launcher
