#pragma once

#include <sys/types.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

// The memory that the members of a communicator share. It starts as zeros.
namespace mock {

/// A ring buffer from one member to another.
struct Link {
  /// Writes as much of `bytes` as fits, and advances `bytes`.
  void write(std::span<const std::byte>& bytes) {
    const std::uint64_t at = written % ring.size();
    const std::size_t size =
        std::min({bytes.size(), ring.size() - (written - taken), ring.size() - at});
    std::copy_n(bytes.data(), size, &ring[at]);
    written += size;
    bytes = bytes.subspan(size);
  }

  /// Reads as much as has arrived into `room`, and advances `room`.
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
  /// A digest of each launch that involves both members. It is written at launch, so the peer
  /// detects a mismatch even if this member's stream never reaches the kernel.
  std::atomic<std::uint64_t> launches;
  std::array<std::uint64_t, 16'384> journal;
};

struct Segment {
  static constexpr std::size_t kMaxMembers = 8;

  std::array<std::atomic<pid_t>, kMaxMembers> processes;
  std::array<std::atomic<bool>, kMaxMembers> has_aborted;
  /// Indexed by sender, then by receiver.
  std::array<std::array<Link, kMaxMembers>, kMaxMembers> links;
};

}  // namespace mock
