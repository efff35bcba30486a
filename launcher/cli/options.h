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

/// How long a host gets no new workers after its first failure, and after any number of them.
struct Cooldown {
  Duration shortest;
  Duration longest;
};

/// The options of a job whose workers come and go.
struct Elasticity {
  /// The slots that it needs to start, the workers that it needs to go on, and the most it takes.
  Rank initial = 1;
  Rank fewest = 1;
  Rank most = 1;
  /// Empty if the hosts are those of the options.
  std::string discovery_script;
  /// Of a host that the script prints without a number.
  Rank slots = 1;
  Timeout timeout;
  std::optional<int> most_resets;
  /// Without one, a host that has failed gets no new workers ever.
  std::optional<Cooldown> cooldown;
};

/// What the command line, and the files that it names, ask for.
struct Options {
  std::vector<std::string> command;
  /// Unless the job is elastic, each has as many slots as it gets ranks.
  Hosts hosts;
  std::optional<Elasticity> elastic;
  /// What the options set for the ranks.
  Environment::Values variables;

  /// Nothing leaves it to the launcher.
  std::optional<bool> use_mpi;
  std::vector<std::string> mpirun_arguments;
  std::vector<std::string> ssh_arguments;

  Timeout timeout;
  /// How long ranks have between a signal and SIGKILL.
  Duration grace_period{};

  std::string output_folder;
  bool prefix_timestamp = false;
  /// For `roundel.run`: holds the task for all ranks, and gets their results.
  std::string task_folder;

  bool dry_run = false;
  bool verbose = false;
  /// To be printed before the job starts.
  std::vector<std::string> remarks;
};

/// Returns an exit status instead if there is nothing to run, after printing why. Throws if a file
/// or a value is bad.
std::variant<Options, int> parse_options(std::vector<std::string> words);

}  // namespace roundel::launcher
