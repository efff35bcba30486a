#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launcher/cli/options.h"
#include "launcher/common/protocol.h"

namespace roundel::launcher {

/// Why a job has ended early.
struct Cause {
  std::string message;
  /// The rank at fault, if there is one.
  std::optional<Rank> rank;
};

/// A fault that has sent an elastic job back to a commit, or ended it.
struct Failure {
  std::string cause;
  WorkerId worker = 0;
  Rank rank = 0;
  /// Empty unless the job has recovered. Faults with one recovery put its whole cost on the first.
  std::optional<std::int64_t> steps_redone;
  std::optional<Duration> time_lost;
};

/// How a job has ended.
struct Summary {
  struct RankEnd {
    std::string host;
    /// No value if the rank never started, or its host was lost.
    std::optional<int> wait_status;
    Duration time{};
  };

  int exit_status = 0;
  std::optional<Cause> cause;
  std::string transports;
  Duration time{};
  /// Indexed by worker id.
  std::vector<RankEnd> ranks;
  /// The workers of the last epoch, by rank.
  std::vector<WorkerId> members;
  int epochs = 1;
  std::vector<Failure> failures;
};

/// Writes the logs and summary of --output-filename, and the results of `roundel.run`. A file is
/// open only during a write, because a large job has more files than a process may hold open.
class JobFiles {
 public:
  /// Throws if the files cannot be made.
  explicit JobFiles(const Options& options);

  /// Creates the log files of all workers up to `last` that have none yet.
  void open_logs(WorkerId last);
  void append(Rank rank, Stream stream, std::string_view bytes);
  void summarize(const Summary& summary);
  /// Returns new write errors, at most one for each file. They do not end the job.
  std::vector<std::string> take_failures() { return std::exchange(failures_, {}); }

 private:
  /// Empty if that stream is not kept.
  [[nodiscard]] std::filesystem::path path_of(Rank rank, Stream stream) const;
  void write(const std::filesystem::path& path, int mode, std::string_view bytes);

  std::filesystem::path logs_;
  std::filesystem::path task_;
  std::size_t digits_ = 0;
  WorkerId opened_ = 0;
  std::set<std::filesystem::path> failed_;
  std::vector<std::string> failures_;
};

}  // namespace roundel::launcher
