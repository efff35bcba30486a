#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// Adapts the shared-memory transport for the collectives: peers are members of a group, and the
/// outbox is divided into equal slots. Empty transfers and those between a member and itself are
/// skipped. Only the thread that runs the batch may use it.
class Rounds : NonMovable {
 public:
  Rounds(const RankGroup& group, std::size_t slots);
  /// Ends the last round, so that no peer has to wait for what this rank does next.
  ~Rounds() { group_.transport.end_round(); }

  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }

  void begin();
  /// Copies `range` of `from` into `slot`, and returns the copy.
  std::span<const std::byte> fill(std::size_t slot, const BufferList& from, Range range,
                                  Cache cache = Cache::use);
  /// Sends the first `size` bytes of a slot that has been filled.
  void send(std::size_t member, std::size_t slot, std::size_t size);
  void send_to_all(std::size_t slot, std::size_t size);
  /// These two fill the slot and then send it.
  void send(std::size_t member, std::size_t slot, const BufferList& from, Range range);
  void send_to_all(std::size_t slot, const BufferList& from, Range range);
  /// Adds a receive from `member`'s `slot`. Receives must be in the order of that member's sends.
  void receive(std::size_t member, std::size_t slot, std::size_t size);

  void post() { group_.transport.post(sends_, receives_); }
  /// Returns the received data in the order of the `receive` calls. It is valid until `begin`.
  std::span<const Received> await();
  std::span<const Received> exchange() {
    post();
    return await();
  }
  /// For a group of two, in place of sends and receives: see `ShmTransport::swap_outboxes`.
  std::byte* swap_outboxes() {
    return outbox_ = group_.transport.swap_outboxes(group_.ranks[1 - group_.me], group_.on_wait);
  }

 private:
  [[nodiscard]] bool is_skipped(std::size_t member, std::size_t size) const {
    return size == 0 || member == group_.me;
  }

  RankGroup group_;
  std::size_t slot_bytes_;
  std::byte* outbox_ = nullptr;
  std::vector<ShmTransport::Transfer> sends_;
  std::vector<ShmTransport::Transfer> receives_;
  std::vector<Received> received_;
};

}  // namespace roundel
