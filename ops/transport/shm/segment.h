#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/file.h"
#include "base/non_movable.h"
#include "base/time.h"
#include "ops/transport/staging.h"

namespace roundel::shm {

/// A rank fills one outbox while its peers still read the other.
inline constexpr std::size_t kOutboxes = 2;

/// The room for a rank's ballot in a vote. Untouched pages take no memory.
inline constexpr std::size_t kBallotBytes = std::size_t{68} << 10;

/// Starts to take a cache line from the other cores, so that a later write does not wait for it.
inline void prefetch_to_write(const void* address) {
#ifdef __x86_64__
  // The builtin would fetch the line only for reading, unless the whole build required PRFCHW.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, /*for_writing=*/1);
#endif
}

/// How many of the host's ranks have cast their ballots in the latest vote.
struct alignas(std::uint64_t) VoteCount {
  std::uint32_t term;
  /// The low bits of the vote's index.
  std::uint16_t index;
  std::uint16_t ballots;

  bool operator==(const VoteCount&) const = default;
};

/// Tells a reader where to find the writer's data for one round.
struct Post {
  /// The outbox that holds the data, numbered across all ranks of the host.
  std::uint16_t outbox;
  /// Whether the writer both sends to and receives from the reader in this round, and nobody else.
  bool exclusive;
  std::uint8_t padding;
};

/// A futex on which its owner sleeps until another rank has made progress.
class alignas(kCacheLine) Doorbell {
 public:
  /// Sleeps until `ring` is called or `timeout` has passed, unless `ready()` is already true.
  template <typename Predicate>
  void sleep_unless(Predicate ready, Duration timeout) {
    asleep_ = 1;
    if (!ready()) sleep(timeout);
    asleep_ = 0;
  }
  /// Costs a system call only if the owner is asleep.
  void ring();

 private:
  void sleep(Duration timeout);

  std::atomic<std::uint32_t> asleep_;
};

/// The notifications from one writer to one reader. Only the writer modifies it.
struct alignas(kCacheLine) Mailbox {
  /// The number of rounds in which the writer has sent data to the reader.
  std::atomic<std::uint64_t> posted;
  /// Post p is at index p % kOutboxes. A writer never has more than kOutboxes posts outstanding.
  std::array<std::atomic<Post>, kOutboxes> posts;
  /// The number of posts in the opposite direction that this writer has finished reading.
  std::atomic<std::uint64_t> released;
};

/// The memory that the ranks of a host share. It is an anonymous file, so it is freed when the last
/// rank exits for any reason, and the size of /dev/shm does not limit it. It contains no locks, so
/// a rank that dies cannot leave one held. Any thread may call the accessors.
class Segment : NonMovable {
 public:
  /// Creates the file. One rank calls this and passes the descriptor to the others.
  static File create();

  Segment(const File& memory, Rank ranks, std::size_t capacity);
  ~Segment();

  [[nodiscard]] Doorbell& doorbell(Rank owner) const;
  [[nodiscard]] Mailbox& mailbox(Rank writer, Rank reader) const;
  [[nodiscard]] std::byte* outbox(std::size_t number) const;
  [[nodiscard]] std::atomic<VoteCount>& vote_count() const;
  /// Each rank has two slots for ballots.
  [[nodiscard]] std::byte* ballot(Rank owner, std::size_t slot) const;

 private:
  std::size_t ranks_;
  std::size_t capacity_;
  /// The offset of the ballots, which follow the doorbells, mailboxes and vote count.
  std::size_t ballots_;
  std::size_t header_bytes_;
  std::size_t bytes_;
  std::byte* base_ = nullptr;
};

}  // namespace roundel::shm
