#include "ops/collectives/rounds.h"

namespace roundel {

Rounds::Rounds(const Team& team, std::size_t slots)
    : team_(team), slot_bytes_(team.transport.capacity() / slots / kCacheLine * kCacheLine) {}

void Rounds::begin() {
  outbox_ = team_.transport.begin_round(team_.on_wait);
  sends_.clear();
  receives_.clear();
  arrivals_.clear();
}

std::span<const std::byte> Rounds::fill(std::size_t slot, const BufferList& from, Range range,
                                        Cache cache) {
  const std::span<std::byte> copy(outbox_ + slot * slot_bytes_, range.size);
  from.read(range.offset, copy, cache);
  return copy;
}

void Rounds::fill(std::size_t slot, std::span<const std::byte> from) {
  kernels::copy(from, outbox_ + slot * slot_bytes_);
}

void Rounds::send(std::size_t member, std::size_t slot, std::size_t size) {
  if (is_dropped(member, size)) return;
  sends_.push_back({.peer = team_.ranks[member], .offset = slot * slot_bytes_, .size = size});
}

void Rounds::send_to_all(std::size_t slot, std::size_t size) {
  for (std::size_t member = 0; member < team_.size(); ++member) send(member, slot, size);
}

void Rounds::send(std::size_t member, std::size_t slot, const BufferList& from, Range range) {
  if (member != team_.me) send(member, slot, fill(slot, from, range).size());
}

void Rounds::send_to_all(std::size_t slot, const BufferList& from, Range range) {
  if (team_.size() > 1) send_to_all(slot, fill(slot, from, range).size());
}

void Rounds::expect(std::size_t member, std::size_t slot, std::size_t size) {
  if (is_dropped(member, size)) return;
  receives_.push_back({.peer = team_.ranks[member], .offset = slot * slot_bytes_, .size = size});
  arrivals_.push_back({.member = member, .slot = slot});
}

std::span<const Rounds::Arrival> Rounds::await() {
  team_.transport.await(receives_, team_.on_wait);
  for (std::size_t i = 0; i < arrivals_.size(); ++i) {
    arrivals_[i].bytes = {receives_[i].data, receives_[i].size};
  }
  return arrivals_;
}

}  // namespace roundel
