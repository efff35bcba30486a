#include "ops/transport/shm/shm_transport.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

/// An outbox should fit a core's cache, yet give each peer a slot large enough to amortize a round.
std::size_t wanted_capacity(const ShmTransport::Options& options) {
  if (options.staging_bytes != 0) return options.staging_bytes;
  constexpr std::size_t kPerRank = std::size_t{128} << 10;
  return static_cast<std::size_t>(std::clamp(options.ranks, 4, 16)) * kPerRank;
}

bool is_exclusive(std::span<const ShmTransport::Transfer> sends,
                  std::span<const ShmTransport::Transfer> receives) {
  if (sends.empty() || receives.empty()) return false;
  const auto is_partner = [&](const ShmTransport::Transfer& transfer) {
    return transfer.peer == sends.front().peer;
  };
  return std::ranges::all_of(sends, is_partner) && std::ranges::all_of(receives, is_partner);
}

}  // namespace

ShmTransport::ShmTransport(const File& memory, const Options& options)
    : rank_(options.rank),
      spin_(options.spin),
      capacity_(fit_capacity(wanted_capacity(options), options.job_size)),
      segment_(memory, options.ranks, capacity()),
      peers_(static_cast<std::size_t>(options.ranks)) {
  reset_outboxes();
}

std::byte* ShmTransport::begin_round(const WaitCallback& on_wait) {
  end_round();
  if (interrupted_) throw transfer_interrupted();
  current_outbox_ = (current_outbox_ + 1) % shm::kOutboxes;
  Outbox& outbox = outboxes_.at(current_outbox_);
  for (const PendingRead& read : outbox.pending_reads) {
    const shm::Mailbox& mailbox = segment_.mailbox(read.reader, rank_);
    wait_until([&] { return mailbox.released >= read.post; }, on_wait);
  }
  outbox.pending_reads.clear();
  return segment_.outbox(outbox.number);
}

void ShmTransport::post(std::span<const Transfer> sends, std::span<const Transfer> receives) {
  exclusive_ = is_exclusive(sends, receives);
  for (const Transfer& transfer : sends) {
    if (!std::exchange(peer(transfer.peer).posted_this_round, true)) notify(transfer.peer);
  }
  for (const Transfer& transfer : sends) peer(transfer.peer).posted_this_round = false;
}

void ShmTransport::await(std::span<Transfer> receives, const WaitCallback& on_wait) {
  for (Transfer& transfer : receives)
    transfer.data = receive(transfer.peer, on_wait) + transfer.offset;
}

std::byte* ShmTransport::swap_outboxes(Rank partner, const WaitCallback& on_wait) {
  if (interrupted_) throw transfer_interrupted();
  // Releasing a post also releases the earlier ones, so the round needs to track only its last.
  Outbox& outbox = outboxes_.at(current_outbox_);
  outbox.pending_reads.clear();
  reading_from_.clear();
  peer(partner).reading = nullptr;

  exclusive_ = true;
  notify(partner);
  receive(partner, on_wait);
  return segment_.outbox(outbox.number);
}

void ShmTransport::end_round() {
  for (const Rank writer : reading_from_) {
    peer(writer).reading = nullptr;
    segment_.mailbox(rank_, writer).released = peer(writer).received;
    segment_.doorbell(writer).ring();
  }
  reading_from_.clear();
}

void ShmTransport::interrupt() {
  interrupted_ = true;
  wake();
}

void ShmTransport::rewind() {
  // A peer that is still in a round sees these counters drop, and waits until it is interrupted.
  for (Rank other = 0; other < std::ssize(peers_); ++other) {
    shm::Mailbox& mailbox = segment_.mailbox(rank_, other);
    mailbox.posted = 0;
    mailbox.released = 0;
    peer(other) = {};
  }
  reset_outboxes();
  reading_from_.clear();
  interrupted_ = false;
}

void ShmTransport::reset_outboxes() {
  auto number = static_cast<std::uint16_t>(static_cast<std::size_t>(rank_) * shm::kOutboxes);
  for (Outbox& outbox : outboxes_) outbox = {.number = number++};
}

void ShmTransport::notify(Rank reader) {
  Outbox& outbox = outboxes_.at(current_outbox_);
  const std::uint64_t post = ++peer(reader).posted;
  shm::Mailbox& mailbox = segment_.mailbox(rank_, reader);
  mailbox.posts.at(post % shm::kOutboxes)
      .store({.outbox = outbox.number, .exclusive = exclusive_}, std::memory_order_relaxed);
  mailbox.posted = post;
  segment_.doorbell(reader).ring();
  outbox.pending_reads.push_back({reader, post});
}

const std::byte* ShmTransport::receive(Rank writer, const WaitCallback& on_wait) {
  Peer& from = peer(writer);
  if (from.reading != nullptr) return from.reading;
  const shm::Mailbox& mailbox = segment_.mailbox(writer, rank_);
  ++from.received;
  wait_until([&] { return mailbox.posted >= from.received; }, on_wait);
  const shm::Post post = mailbox.posts.at(from.received % shm::kOutboxes);
  // Swap outboxes. The pending read still applies: the peer releases both when it ends the round.
  if (exclusive_ && post.exclusive) outboxes_.at(current_outbox_).number = post.outbox;
  reading_from_.push_back(writer);
  return from.reading = segment_.outbox(post.outbox);
}

}  // namespace roundel
