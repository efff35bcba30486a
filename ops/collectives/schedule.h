#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace roundel {

/// An allreduce algorithm between hosts, as one host's sends and receives. All hosts have the same
/// number of steps, and a send is received in the step of the same number.
struct Schedule {
  /// Consecutive parts of the data, and the host that they go to or come from.
  struct Endpoint {
    std::size_t host = 0;
    std::size_t first_part = 0;
    std::size_t parts = 1;
    /// Whether this host uses these parts for the first time, so that they still hold its input.
    bool is_fresh = false;
  };

  /// What happens to the received data.
  enum class Effect : std::uint8_t {
    /// It is reduced into this host's parts.
    combine,
    /// Like `combine`, but this is the parts' last reduction.
    complete,
    /// It is the final result, and overwrites the parts.
    replace,
  };

  struct Step {
    std::optional<Endpoint> to;
    std::optional<Endpoint> from;
    Effect effect = Effect::replace;
  };

  /// The number of parts into which the data is cut.
  std::size_t parts = 1;
  /// The most parts that one message has, on any host.
  std::size_t parts_per_message = 1;
  std::vector<Step> steps;
};

/// The fewest steps: log2(hosts), plus two if that is not whole. Each step sends all of the data.
Schedule recursive_doubling(std::size_t host, std::size_t hosts);

/// Twice the steps of recursive doubling, but a host sends less than twice the data in all. If the
/// number of hosts is not a power of two, some hosts send the data once more.
Schedule halving_and_doubling(std::size_t host, std::size_t hosts);

/// Each host sends less than twice the data, to one neighbour, in 2 (hosts - 1) steps.
Schedule ring(std::size_t host, std::size_t hosts);

using Algorithm = Schedule (*)(std::size_t host, std::size_t hosts);

/// Chooses the fastest of those three for this many bytes on each rail.
Algorithm choose_algorithm(std::size_t hosts, std::size_t bytes);

/// Up to this size, latency matters more than bandwidth, and an allreduce has only one rail.
inline constexpr std::size_t kMaxOneRailBytes = std::size_t{64} << 10;

}  // namespace roundel
