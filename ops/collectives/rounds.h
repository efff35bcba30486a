#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// A transport's rounds in the terms that collectives think in: members instead of ranks, and an
/// outbox cut into equal slots. Empty ranges cost nothing, and nor does what a member sends to or
/// expects from itself, which is dropped.
class Rounds {
 public:
  struct Arrival {
    std::size_t member;
    std::size_t slot;
    std::span<const std::byte> bytes;
  };

  Rounds(const Team& team, std::size_t slots);

  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }

  void begin();
  /// Copies `range` of `from` into `slot`, and returns the copy.
  std::span<const std::byte> fill(std::size_t slot, const BufferList& from, Range range,
                                  Cache cache = Cache::use);
  void fill(std::size_t slot, std::span<const std::byte> from);
  /// Sends the first `size` bytes of a slot that has been filled.
  void send(std::size_t member, std::size_t slot, std::size_t size);
  void send_to_all(std::size_t slot, std::size_t size);
  /// Fill and send in one.
  void send(std::size_t member, std::size_t slot, const BufferList& from, Range range);
  void send_to_all(std::size_t slot, const BufferList& from, Range range);
  /// Announces what `member` sends to this one. The order is that of the sender's calls.
  void expect(std::size_t member, std::size_t slot, std::size_t size);

  void post() { team_.transport.post(sends_, receives_); }
  /// Returns what was expected, readable until the next round begins.
  std::span<const Arrival> await();
  std::span<const Arrival> exchange() {
    post();
    return await();
  }

 private:
  [[nodiscard]] bool is_dropped(std::size_t member, std::size_t size) const {
    return size == 0 || member == team_.me;
  }

  Team team_;
  std::size_t slot_bytes_;
  std::byte* outbox_ = nullptr;
  std::vector<Parcel> sends_;
  std::vector<Parcel> receives_;
  std::vector<Arrival> arrivals_;
};

/// Part `index` of `range`, when that is cut into `parts` at multiples of a cache line.
inline Range slice(Range range, std::size_t index, std::size_t parts) {
  const std::size_t lines = (range.size + kCacheLine - 1) / kCacheLine;
  const std::size_t size = (lines + parts - 1) / parts * kCacheLine;
  return range.part(index * size, size);
}

}  // namespace roundel
