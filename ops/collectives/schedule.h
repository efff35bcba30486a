#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

// The ways in which hosts can allreduce a piece of data among themselves, as plain schedules.
namespace roundel {

/// What one host does in one step.
struct Hop {
  struct Leg {
    std::size_t host;
    std::size_t part;
  };
  enum class Effect : std::uint8_t {
    /// What arrives is reduced with this host's part.
    combine,
    /// The same, and the result is then complete.
    complete,
    /// What arrives is complete, and takes the part's place.
    replace,
  };

  std::optional<Leg> to;
  std::optional<Leg> from;
  Effect effect = Effect::replace;
};

/// All hosts have as many hops, and take them together.
struct Schedule {
  /// Into how many the piece is cut.
  std::size_t parts;
  std::vector<Hop> hops;
};

/// The fewest bytes: each host sends the piece less than twice, in 2 (hosts - 1) hops.
Schedule ring(std::size_t host, std::size_t hosts);
/// The fewest hops: log2(hosts), and two more unless that is whole. Each sends all of the piece.
Schedule recursive_doubling(std::size_t host, std::size_t hosts);

}  // namespace roundel
