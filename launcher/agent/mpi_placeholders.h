#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"

// The two placeholder processes that mpirun starts instead of a rank and of ssh. See `Mpirun`.
namespace roundel::launcher {

inline constexpr std::string_view kRankPlaceholderFlag = "--as-mpi-rank";
inline constexpr std::string_view kShellPlaceholderFlag = "--as-mpi-shell";

/// The variables that hold this host's path of roundelrun, and `JobSpec::socket_prefix`.
inline constexpr std::string_view kPlaceholderVariable = "ROUNDEL_STAND_IN";
inline constexpr std::string_view kSocketsVariable = "ROUNDEL_SOCKETS";

inline constexpr std::string_view kShellService = "-shell";
std::string rank_service(Rank rank);

/// The command that mpirun starts for each rank.
std::vector<std::string> rank_placeholder_command();

/// Sends this process's `MpiSlot` to the agent, and stays alive until the agent disconnects.
int run_rank_placeholder();
/// Takes a host and a command, as ssh does, and asks that host's agent to run the command.
int run_shell_placeholder(std::span<const std::string> arguments);

}  // namespace roundel::launcher
