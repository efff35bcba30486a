#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/file.h"
#include "ops/transport/transport.h"

namespace roundel::shm {

/// A rank fills one outbox while its peers still read the other.
inline constexpr std::size_t kOutboxes = 2;

/// What a rank can show with its vote. Only the pages that it has used take memory.
inline constexpr std::size_t kProposalSlotBytes = std::size_t{256} << 10;

/// What a rank posts to a peer in one round.
struct Post {
  /// The outbox that holds the parcels, numbered across all ranks.
  std::uint16_t outbox;
  /// Whether the writer deals with nobody but the reader in this round, and in both directions.
  bool exclusive;
  std::uint8_t padding;
};

/// Lets one rank sleep until another has something for it.
class alignas(kCacheLine) Doorbell {
 public:
  /// Sleeps until it is rung or `most` has passed, unless `ready()` holds by then.
  template <typename Predicate>
  void sleep_unless(Predicate ready, Duration most) {
    asleep_ = 1;
    if (!ready()) sleep(most);
    asleep_ = 0;
  }
  /// Costs a system call only if the owner is asleep.
  void ring();

 private:
  void sleep(Duration most);

  std::atomic<std::uint32_t> asleep_;
};

/// What one rank tells another. Only that one rank writes it.
struct alignas(kCacheLine) Mailbox {
  /// The rounds in which it has had parcels for the reader.
  std::atomic<std::uint64_t> posted;
  /// Post p is at p % kOutboxes. A rank has no more than that outstanding.
  std::array<std::atomic<Post>, kOutboxes> posts;
  /// The reader's posts that it has finished with.
  std::atomic<std::uint64_t> released;
};

/// The memory that the ranks of a host share. It has no name, so it vanishes with the last of them
/// however they end, and is not subject to the size of /dev/shm. It holds no lock, so no rank's
/// death can leave it locked.
class Segment : NonMovable {
 public:
  /// Makes the memory, for one rank to pass to the others.
  static File create();

  Segment(const File& memory, Rank ranks, std::size_t capacity);
  ~Segment();

  [[nodiscard]] Doorbell& doorbell(Rank owner) const;
  [[nodiscard]] Mailbox& mailbox(Rank writer, Rank reader) const;
  [[nodiscard]] std::byte* outbox(std::size_t number) const;
  /// For the vote lane: one word for all, and two papers for each rank.
  [[nodiscard]] std::atomic<std::uint64_t>& vote_state() const;
  [[nodiscard]] std::byte* proposal_slot(Rank owner, std::size_t parity) const;

 private:
  std::size_t ranks_;
  std::size_t capacity_;
  /// Where the papers begin, after doorbells, mailboxes and ballot.
  std::size_t proposal_slots_;
  std::size_t header_bytes_;
  std::size_t bytes_;
  std::byte* base_ = nullptr;
};

}  // namespace roundel::shm
