#pragma once

#include <sys/types.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

// The memory that the members of a communicator share. It starts as zeros.
namespace stand_in {

/// From one member to another.
struct Link {
  /// Takes as much from the front of `bytes` as there is room for.
  void write(std::span<const std::byte>& bytes) {
    const std::uint64_t at = written % ring.size();
    const std::size_t size =
        std::min({bytes.size(), ring.size() - (written - taken), ring.size() - at});
    std::copy_n(bytes.data(), size, &ring[at]);
    written += size;
    bytes = bytes.subspan(size);
  }

  /// Fills as much of the front of `room` as has arrived.
  void read(std::span<std::byte>& room) {
    const std::uint64_t at = taken % ring.size();
    const std::size_t size = std::min({room.size(), written - taken, ring.size() - at});
    std::copy_n(&ring[at], size, room.data());
    taken += size;
    room = room.subspan(size);
  }

  std::atomic<std::uint64_t> written;
  std::atomic<std::uint64_t> taken;
  std::array<std::byte, 32'768> ring;
  /// A digest of each launch that involves both ends, written as it is made. So the other end sees
  /// a disagreement even if the stream never gets that far.
  std::atomic<std::uint64_t> launches;
  std::array<std::uint64_t, 16'384> journal;
};

struct Segment {
  static constexpr std::size_t kMostMembers = 8;

  std::array<std::atomic<pid_t>, kMostMembers> processes;
  std::array<std::atomic<bool>, kMostMembers> has_aborted;
  /// From, then to.
  std::array<std::array<Link, kMostMembers>, kMostMembers> links;
};

}  // namespace stand_in
