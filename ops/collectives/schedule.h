#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

// Allreduce algorithms between hosts, expressed as lists of sends and receives.
namespace roundel {

/// What one host does in one step.
struct ScheduleStep {
  struct Endpoint {
    std::size_t host;
    std::size_t part;
  };
  enum class Effect : std::uint8_t {
    /// Reduce the received data into this host's part.
    combine,
    /// Like `combine`, but this is the part's last reduction, so the postscale is applied.
    complete,
    /// The received data is the final result, and overwrites the part.
    replace,
  };

  std::optional<Endpoint> to;
  std::optional<Endpoint> from;
  Effect effect = Effect::replace;
};

/// One host's steps. All hosts have the same number of steps and take them in lockstep.
struct Schedule {
  /// The number of parts into which the data is cut.
  std::size_t parts;
  std::vector<ScheduleStep> steps;
};

/// Minimizes bytes: each host sends less than twice the data, in 2 (hosts - 1) steps.
Schedule ring(std::size_t host, std::size_t hosts);
/// Minimizes steps: log2(hosts), plus two if that is not whole. Each step sends all of the data.
Schedule recursive_doubling(std::size_t host, std::size_t hosts);

}  // namespace roundel
