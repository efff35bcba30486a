#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <variant>

#include "base/non_movable.h"
#include "launcher/cli/options.h"
#include "net/event_loop.h"

namespace roundel::launcher {

/// Runs the host discovery script once a second and parses its output, without blocking.
class Discovery : NonMovable {
 public:
  /// The result of one run: a list of hosts, which may be empty, or an error.
  using Result = std::variant<Hosts, Error>;

  /// A run that takes longer than `timeout` is killed.
  Discovery(net::EventLoop& loop, const ElasticOptions& options, Timeout timeout)
      : loop_(loop), options_(options), timeout_(timeout) {}

  /// Whether the script has closed its output. Its exit is then imminent, but wakes no event loop.
  [[nodiscard]] bool is_exiting() const { return pid_ != 0 && !output_pipe_; }
  std::optional<Result> advance(Duration now);
  [[nodiscard]] bool owns(pid_t pid) const { return pid == pid_; }

 private:
  void start();
  std::optional<Hosts> collect(Duration now);
  [[noreturn]] void fail(const std::string& reason);

  net::EventLoop& loop_;
  const ElasticOptions& options_;
  Timeout timeout_;
  std::optional<Duration> began_;
  /// 0 between runs.
  pid_t pid_ = 0;
  net::WatchedFile output_pipe_;
  net::WatchedFile errors_pipe_;
  std::string output_;
  std::string errors_;
  /// The last result is cached, because resolving host names is slow.
  std::string known_output_;
  Hosts known_hosts_;
};

}  // namespace roundel::launcher
