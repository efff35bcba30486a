#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/non_movable.h"
#include "launcher/agent/mpi_folders.h"
#include "launcher/cli/options.h"
#include "launcher/common/channel.h"
#include "launcher/common/protocol.h"

namespace roundel::launcher {

inline constexpr std::string_view kAgentFlag = "--as-agent";

struct AgentEvent {
  std::size_t agent;
  Event event;
};

/// The launcher's connections to its agents, which are numbered as they are added. The destructor
/// waits a few seconds for the agents to clean up, and explaining an agent's loss may take one
/// second. Nothing else blocks.
class AgentPool : NonMovable {
 public:
  /// A remote agent that sends nothing for `heartbeat_timeout` is lost.
  AgentPool(net::EventLoop& loop, const Options& options, const JobSpec& spec,
            Timeout heartbeat_timeout);
  ~AgentPool();

  /// Starts an agent and returns its index. The agent gets the `JobSpec` after its greeting.
  std::size_t add(const Host& host);
  void send(std::size_t agent, const Request& request);
  void send_all(const Request& request);
  /// Disconnects an agent, which then kills its processes and exits.
  void remove(std::size_t agent);
  /// The end of ssh's stderr, as a suffix for an error message. May be empty.
  [[nodiscard]] std::string ssh_error_suffix(std::size_t agent) const;

  /// Whether `pid` is the process of a live agent, which this pool will reap.
  [[nodiscard]] bool owns(pid_t pid) const;

  /// Returns the new events. A lost agent's last event is an `AgentError`.
  std::vector<AgentEvent> take();
  /// A local agent that is killed cannot remove its folders. The destructor does so, once no
  /// process is left that could still write to them.
  void remove_at_end(MpiFolders folders) { mpi_folders_.push_back(std::move(folders)); }

 private:
  struct Agent {
    bool is_local;
    Channel channel;
    pid_t pid;
    net::WatchedFile ssh_errors;
    std::string ssh_error_tail;
    /// The bytes received so far, until the greeting is complete. Then it has no value.
    std::optional<std::string> preamble = "";
    Duration last_received{};
    bool is_gone = false;
  };

  void receive_greeting(Agent& agent, std::string& preamble);
  void receive(std::size_t index, std::vector<AgentEvent>& events);
  [[nodiscard]] std::string describe_end(std::size_t index);

  net::EventLoop& loop_;
  const Options& options_;
  std::string spec_;
  Timeout heartbeat_timeout_;
  Stopwatch clock_;
  Duration next_heartbeat_{};
  std::vector<Agent> agents_;
  std::vector<MpiFolders> mpi_folders_;
};

}  // namespace roundel::launcher
