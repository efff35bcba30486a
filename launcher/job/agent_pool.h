#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/non_movable.h"
#include "launcher/cli/options.h"
#include "launcher/common/channel.h"
#include "launcher/common/protocol.h"

namespace roundel::launcher {

inline constexpr std::string_view kAgentFlag = "--as-agent";

/// The job's agents, numbered as they are added. It never blocks, until it is destroyed
/// and waits briefly for each to clean up.
class AgentPool : NonMovable {
 public:
  struct News {
    std::size_t agent;
    Event event;
  };

  /// A remote agent that falls `silent` for so long is lost.
  AgentPool(net::EventLoop& loop, const Options& options, const JobSpec& spec, Timeout silent);
  ~AgentPool();

  /// Starts one, and briefs it when it has greeted. Returns its number.
  std::size_t add(const Host& host);
  void send(std::size_t agent, const Order& order);
  void send_all(const Order& order);
  /// Ends an agent that is not needed.
  void dismiss(std::size_t agent);
  /// What ssh has said so far.
  [[nodiscard]] std::string last_words(std::size_t agent) const;

  /// Whether that is the process of an agent whose end is yet to be explained.
  [[nodiscard]] bool owns(pid_t pid) const;

  [[nodiscard]] net::EventLoop& loop() const { return loop_; }
  /// An agent that is lost has `Trouble` as its last news.
  std::vector<News> take();

 private:
  struct Agent {
    bool is_local;
    Channel channel;
    pid_t pid;
    net::WatchedFile ssh_errors;
    std::string said;
    /// All that has come before the end of the greeting; nothing once that has.
    std::optional<std::string> preamble = "";
    Duration last_heard{};
    bool is_gone = false;
  };

  void hear_greeting(Agent& agent, std::string& preamble);
  void hear(std::size_t index, std::vector<News>& news);
  [[nodiscard]] std::string explain_end(std::size_t index);

  net::EventLoop& loop_;
  const Options& options_;
  std::string spec_;
  Timeout silent_;
  Stopwatch clock_;
  Duration next_beat_{};
  std::vector<Agent> agents_;
};

}  // namespace roundel::launcher
