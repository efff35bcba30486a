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

/// The room for a rank's proposal in shared-memory negotiation. Untouched pages take no memory.
inline constexpr std::size_t kProposalSlotBytes = std::size_t{256} << 10;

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
  /// For shared-memory negotiation: one state word in all, and two proposal slots for each rank.
  [[nodiscard]] std::atomic<std::uint64_t>& vote_state() const;
  [[nodiscard]] std::byte* proposal_slot(Rank owner, std::size_t parity) const;

 private:
  std::size_t ranks_;
  std::size_t capacity_;
  /// The offset of the proposal slots, which follow the doorbells, mailboxes and vote state.
  std::size_t proposal_slots_;
  std::size_t header_bytes_;
  std::size_t bytes_;
  std::byte* base_ = nullptr;
};

}  // namespace roundel::shm
