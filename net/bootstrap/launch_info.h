#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/ids.h"

namespace roundel::net {

/// The MPI, if any, whose launcher has started a process.
enum class MpiLauncher : std::uint8_t { none, open_mpi, other };

/// What a launcher tells a process, through its environment, about the job that it belongs to.
struct LaunchInfo {
  Rank rank = 0;
  Rank size = 1;
  std::string host;
  /// Where rank 0 listens: "@name" on one host, or else "host:port", with alternatives after
  /// commas. Empty if the ranks must find that out through MPI.
  std::string address;
  /// The secret that admits a process to the job.
  std::string token;
  MpiLauncher mpi = MpiLauncher::none;
  /// Where roundelrun's agent takes complaints; empty under other launchers.
  std::string agent;
  /// In an elastic job, a descriptor that turns readable if the launcher calls the meeting off.
  int recall = -1;
  /// What the launcher calls each rank. It differs if the job is a part of the launcher's.
  std::vector<Rank> launcher_ranks;

  /// Without a launcher, the process is a job of its own. Throws if a launcher has started several
  /// processes in a way that Roundel cannot follow, since each would silently train alone.
  static LaunchInfo from(const Environment& environment);

  /// To a job of only these ranks, numbered in this order. Throws unless this rank is among them.
  [[nodiscard]] LaunchInfo narrowed(const std::vector<Rank>& members) const;
};

inline constexpr std::string_view kAddressVariable = "ROUNDEL_RENDEZVOUS";
inline constexpr std::string_view kTokenVariable = "ROUNDEL_JOB_TOKEN";
inline constexpr std::string_view kAgentVariable = "ROUNDEL_AGENT";

}  // namespace roundel::net
