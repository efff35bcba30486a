#include "launcher/elastic/discovery.h"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "launcher/cli/text_file.h"
#include "launcher/common/processes.h"

namespace roundel::launcher {
namespace {

constexpr Duration kDiscoveryPeriod = std::chrono::seconds(1);
constexpr std::size_t kMaxErrorBytes = 500;

/// Horovod runs the script in a shell, so it may have arguments. An existing file is run directly.
std::vector<std::string> script_command(const std::string& script) {
  std::error_code ignored;
  if (!std::filesystem::exists(script, ignored)) return {"/bin/sh", "-c", script};
  return {std::filesystem::absolute(script)};
}

}  // namespace

std::optional<Discovery::Result> Discovery::advance(Duration now) try {
  if (pid_ != 0) return collect(now);
  if (!began_ || now - *began_ >= kDiscoveryPeriod) {
    began_ = now;
    start();
  }
  return std::nullopt;
} catch (const Error& error) {
  return Error(error.code(), std::string(error.what()).substr(0, 2 * kMaxErrorBytes));
}

void Discovery::start() {
  Pipe output = Pipe::open();
  Pipe errors = Pipe::open();
  pid_ = spawn({.command = script_command(options_.discovery_script),
                .environment = Environment::current().values(),
                .files = {{STDOUT_FILENO, output.write_end.get()},
                          {STDERR_FILENO, errors.write_end.get()}}});
  output_pipe_ = {loop_, std::move(output.read_end)};
  errors_pipe_ = {loop_, std::move(errors.read_end)};
  output_ = errors_ = "";
}

std::optional<Hosts> Discovery::collect(Duration now) {
  int status = 0;
  if (::waitpid(pid_, &status, WNOHANG) != 0) pid_ = 0;
  output_ += drain(output_pipe_);
  errors_ += drain(errors_pipe_);
  errors_.erase(0, errors_.size() - std::min(errors_.size(), kMaxErrorBytes));
  if (output_.size() > kMaxTextMebibytes << 20) {
    fail(concat("it printed more than ", kMaxTextMebibytes, " MiB"));
  }
  if (pid_ != 0) {
    if (timeout_ && now - began_.value_or(now) >= *timeout_) {
      fail(concat("it did not finish within ", *timeout_, " (--start-timeout)"));
    }
    return std::nullopt;
  }
  if (status != 0) {
    const std::vector<std::string> lines = split(errors_, '\n');
    fail(concat("it ", describe_exit(status), lines.empty() ? "" : ", saying: " + lines.back()));
  }
  if (output_ != known_output_) {
    known_hosts_ =
        merge_aliases(parse_discovered(plain_text(output_, "its output"), options_.slots));
    known_output_ = output_;
  }
  return known_hosts_;
}

void Discovery::fail(const std::string& reason) {
  if (pid_ != 0) ::kill(-std::exchange(pid_, 0), SIGKILL);
  throw Error(ErrorCode::system, reason);
}

}  // namespace roundel::launcher
