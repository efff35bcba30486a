#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"

// The two parts that roundelrun plays for mpirun. See `Mpirun` for why.
namespace roundel::launcher {

inline constexpr std::string_view kSeatFlag = "--as-mpi-seat";
inline constexpr std::string_view kShellFlag = "--as-mpi-shell";

/// The program, which may lie elsewhere on each host, and `JobSpec::socket_prefix`.
inline constexpr std::string_view kStandInVariable = "ROUNDEL_STAND_IN";
inline constexpr std::string_view kSocketsVariable = "ROUNDEL_SOCKETS";

inline constexpr std::string_view kShellDoor = "-shell";
std::string seat_door(Rank rank);

/// What mpirun is to start for each rank.
std::vector<std::string> seat_command();

/// Hands this process's place in MPI to the agent, and holds it until the agent lets go.
int run_seat();
/// Takes what ssh would, a host and a command, and has that host's agent run the command.
int run_shell(std::span<const std::string> arguments);

}  // namespace roundel::launcher
