#include "ops/transport/shm/segment.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

#include "base/limits.h"

namespace roundel::shm {
namespace {

constexpr std::size_t kPage = 4096;

// The structs are never constructed: they start as zeroed memory, shared between processes.
static_assert(sizeof(Doorbell) == kCacheLine && sizeof(Mailbox) == kCacheLine);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free &&
              std::atomic<Post>::is_always_lock_free &&
              std::atomic<VoteCount>::is_always_lock_free);
static_assert(limits::kRanks * kOutboxes <= 1U << 16U, "a post must be able to name any outbox");

}  // namespace

void Doorbell::sleep(Duration timeout) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec limit{.tv_sec = seconds.count(), .tv_nsec = (timeout - seconds).count()};
  ::syscall(SYS_futex, &asleep_, FUTEX_WAIT, 1, &limit);
}

void Doorbell::ring() {
  if (asleep_ != 0 && asleep_.exchange(0) != 0) ::syscall(SYS_futex, &asleep_, FUTEX_WAKE, 1);
}

File Segment::create() {
  return File::checked(::memfd_create("roundel", MFD_CLOEXEC), "create shared memory");
}

Segment::Segment(const File& memory, Rank ranks, std::size_t capacity)
    : ranks_(static_cast<std::size_t>(ranks)),
      capacity_(capacity),
      ballots_(((ranks_ * (ranks_ + 1) + 1) * kCacheLine + kPage - 1) / kPage * kPage),
      header_bytes_(ballots_ + ranks_ * 2 * kBallotBytes),
      bytes_(header_bytes_ + ranks_ * kOutboxes * capacity) {
  // Every rank sets the same size, so only the first call has an effect.
  if (::ftruncate(memory.get(), static_cast<off_t>(bytes_)) != 0) {
    throw errno_error(concat("reserve ", bytes_, " bytes of shared memory"));
  }
  void* const base = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (base == MAP_FAILED) throw errno_error(concat("map ", bytes_, " bytes of shared memory"));
  base_ = static_cast<std::byte*>(base);
  // Data loaders fork, and their worker processes must not keep the memory alive.
  ::madvise(base, bytes_, MADV_DONTFORK);
}

Segment::~Segment() {
  ::munmap(base_, bytes_);
}

Doorbell& Segment::doorbell(Rank owner) const {
  return reinterpret_cast<Doorbell*>(base_)[owner];
}

Mailbox& Segment::mailbox(Rank writer, Rank reader) const {
  auto* const mailboxes = reinterpret_cast<Mailbox*>(base_ + ranks_ * sizeof(Doorbell));
  return mailboxes[static_cast<std::size_t>(writer) * ranks_ + static_cast<std::size_t>(reader)];
}

std::byte* Segment::outbox(std::size_t number) const {
  return base_ + header_bytes_ + number * capacity_;
}

std::atomic<VoteCount>& Segment::vote_count() const {
  return *reinterpret_cast<std::atomic<VoteCount>*>(base_ + ballots_ - kCacheLine);
}

std::byte* Segment::ballot(Rank owner, std::size_t slot) const {
  return base_ + ballots_ + (static_cast<std::size_t>(owner) * 2 + slot) * kBallotBytes;
}

}  // namespace roundel::shm
