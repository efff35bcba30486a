#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/ids.h"

namespace roundel::net {

/// Which MPI's launcher, if any, started the process.
enum class MpiLauncher : std::uint8_t { none, open_mpi, other };

/// The process's rank and its job's rendezvous, as a launcher gives them in the environment.
struct LaunchInfo {
  Rank rank = 0;
  Rank size = 1;
  std::string host;
  /// Where rank 0 listens: "@name" on one host, or else a comma-separated list of "host:port"
  /// alternatives. Empty if the ranks must exchange the address through MPI.
  std::string address;
  /// The secret with which the job's processes authenticate each other.
  std::string token;
  MpiLauncher mpi = MpiLauncher::none;
  /// Where roundelrun's agent receives peer failures. Empty under other launchers.
  std::string agent;
  /// In an elastic job, a descriptor that becomes readable if the launcher cancels the rendezvous.
  int cancel_fd = -1;
  /// The launcher's number for each rank. The numbers differ after `narrowed`.
  std::vector<Rank> launcher_ranks;

  /// Without a launcher, the process is a job of size 1. Throws if a launcher started several
  /// processes but gave no size or no rendezvous, because each would silently train alone.
  static LaunchInfo from(const Environment& environment);

  /// Returns a job of only `members`, numbered in that order. Throws unless this rank is a member.
  [[nodiscard]] LaunchInfo narrowed(const std::vector<Rank>& members) const;
};

inline constexpr std::string_view kAddressVariable = "ROUNDEL_RENDEZVOUS";
inline constexpr std::string_view kTokenVariable = "ROUNDEL_JOB_TOKEN";
inline constexpr std::string_view kAgentVariable = "ROUNDEL_AGENT";

}  // namespace roundel::net
