#include "ops/collectives/rounds.h"

namespace roundel {

Rounds::Rounds(const RankGroup& group, std::size_t slots)
    : group_(group), slot_bytes_(slot_size(group.transport.capacity(), slots)) {}

void Rounds::begin() {
  outbox_ = group_.transport.begin_round(group_.on_wait);
  sends_.clear();
  receives_.clear();
  received_.clear();
}

std::span<const std::byte> Rounds::fill(std::size_t slot, const BufferList& from, Range range,
                                        Cache cache) {
  const std::span<std::byte> copy(outbox_ + slot * slot_bytes_, range.size);
  from.read(range.offset, copy, cache);
  return copy;
}

void Rounds::send(std::size_t member, std::size_t slot, std::size_t size) {
  if (is_skipped(member, size)) return;
  sends_.push_back({.peer = group_.ranks[member], .offset = slot * slot_bytes_, .size = size});
}

void Rounds::send_to_all(std::size_t slot, std::size_t size) {
  for (std::size_t member = 0; member < group_.size(); ++member) send(member, slot, size);
}

void Rounds::send(std::size_t member, std::size_t slot, const BufferList& from, Range range) {
  if (member != group_.me) send(member, slot, fill(slot, from, range).size());
}

void Rounds::send_to_all(std::size_t slot, const BufferList& from, Range range) {
  if (group_.size() > 1) send_to_all(slot, fill(slot, from, range).size());
}

void Rounds::receive(std::size_t member, std::size_t slot, std::size_t size) {
  if (is_skipped(member, size)) return;
  receives_.push_back({.peer = group_.ranks[member], .offset = slot * slot_bytes_, .size = size});
  received_.push_back({.member = member});
}

std::span<const Received> Rounds::await() {
  group_.transport.await(receives_, group_.on_wait);
  for (std::size_t i = 0; i < received_.size(); ++i) {
    received_[i].bytes = {receives_[i].data, receives_[i].size};
  }
  return received_;
}

}  // namespace roundel
