#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/environment.h"
#include "base/time.h"
#include "launcher/cli/hosts.h"

namespace roundel::launcher {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;
/// As with timeout(1).
inline constexpr int kExitTimeout = 124;

/// How long a host is blacklisted after its first failure, and at most after repeated failures.
struct Cooldown {
  Duration shortest;
  Duration longest;
};

/// The options of a job that replaces a lost worker, and gives the replacement the same rank.
struct RespawnOptions {
  int max_failures = 0;
  /// Workers that wait in `init` until they are needed. They come on top of `max_workers`.
  Rank spares = 0;
};

/// The options of a job that can gain and lose workers.
struct ElasticOptions {
  /// The slots needed to start, and the range of worker counts with which the job can run.
  Rank initial_slots = 1;
  Rank min_workers = 1;
  Rank max_workers = 1;
  /// Empty if the job uses `Options::hosts`.
  std::string discovery_script;
  /// The slots of a host that the script prints without a number.
  Rank slots = 1;
  Timeout timeout;
  std::optional<int> max_resets;
  /// Without a cooldown, a failed host stays blacklisted.
  std::optional<Cooldown> cooldown;
  std::optional<RespawnOptions> respawn;
};

/// The parsed command line, with the contents of the files that it names.
struct Options {
  std::vector<std::string> command;
  /// Unless the job is elastic, each host has exactly one slot for each of its ranks.
  Hosts hosts;
  std::optional<ElasticOptions> elastic;
  /// The environment variables that the options set for the ranks.
  Environment::Values variables;

  /// Without a value, the launcher chooses.
  std::optional<bool> use_mpi;
  std::vector<std::string> mpirun_arguments;
  std::vector<std::string> ssh_arguments;

  Timeout timeout;
  /// How long ranks have between a signal and SIGKILL.
  Duration grace_period{};

  std::string output_folder;
  bool prefix_timestamp = false;
  /// For `roundel.run`: the folder that holds the pickled function and receives the results.
  std::string task_folder;

  /// The process id of another launcher, whose job is to be described. Nothing is started then.
  std::optional<int> inspect;
  /// Whether to examine the hosts instead of running the command, and the flags that say how a job
  /// reaches and connects them.
  bool doctor = false;
  std::vector<std::string> doctor_flags;
  bool dry_run = false;
  bool verbose = false;
  /// Printed before the job starts.
  std::vector<std::string> warnings;
};

/// If there is nothing to run, prints the help or the usage error and returns an exit status.
/// Throws if a file or a value is bad.
std::variant<Options, int> parse_options(std::vector<std::string> words);

}  // namespace roundel::launcher
