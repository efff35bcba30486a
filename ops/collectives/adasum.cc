#include "ops/collectives/collectives.h"

#include <optional>
#include <unordered_map>

#include "ops/collectives/rounds.h"
#include "ops/kernels/adasum.h"

namespace roundel {
namespace {

/// One member's partners at a level of the tree, where two adjacent blocks combine their results.
struct Pairing {
  bool is_first;
  std::size_t source;
  /// Has several entries if this member's block is the group's last and is smaller than the other.
  std::vector<std::size_t> targets;
};

std::optional<Pairing> find_pairing(const RankGroup& group, std::size_t block) {
  const std::size_t mine = group.me & ~(block - 1);
  const std::size_t theirs = mine ^ block;
  if (theirs >= group.size()) return std::nullopt;
  const auto size_of_block = [&](std::size_t first) {
    return std::min(block, group.size() - first);
  };
  Pairing pairing{mine < theirs, theirs + (group.me - mine) % size_of_block(theirs)};
  for (std::size_t i = group.me - mine; i < size_of_block(theirs); i += size_of_block(mine)) {
    pairing.targets.push_back(theirs + i);
  }
  return pairing;
}

/// Exchanges the tensors and calls `visit(view, range, first block's bytes, second block's bytes)`.
template <typename Visit>
void stream_pairs(const RankGroup& group, const Pairing& pairing, const BufferList& tensors,
                  Visit visit) {
  Rounds rounds(group, 1);
  for (std::size_t offset = 0; offset < tensors.size(); offset += rounds.slot_bytes()) {
    const Range chunk = tensors.part(offset, rounds.slot_bytes());
    rounds.begin();
    std::span<const std::byte> first = rounds.fill(0, tensors, chunk);
    for (const std::size_t target : pairing.targets) rounds.send(target, 0, chunk.size);
    rounds.receive(pairing.source, 0, chunk.size);
    std::span<const std::byte> second = rounds.exchange().front().bytes;
    if (!pairing.is_first) std::swap(first, second);
    tensors.for_each(chunk, [&](const TensorView& view, Range range, std::size_t done) {
      visit(view, range, first.subspan(done, range.size), second.subspan(done, range.size));
    });
  }
}

}  // namespace

/// The weights depend on the whole tensor. Sending it twice avoids storing the partner's tensor.
void adasum(const RankGroup& group, DType dtype, const BufferList& tensors) {
  std::vector<std::byte> combined;
  for (std::size_t block = 1; block < group.size(); block *= 2) {
    const std::optional<Pairing> pairing = find_pairing(group, block);
    if (!pairing) continue;
    std::unordered_map<const TensorView*, kernels::Adasum> sums;
    stream_pairs(group, *pairing, tensors, [&](const TensorView& view, Range, auto a, auto b) {
      sums.try_emplace(&view, dtype).first->second.accumulate(a, b);
    });
    stream_pairs(group, *pairing, tensors,
                 [&](const TensorView& view, Range range, auto a, auto b) {
                   combined.resize(range.size);
                   sums.at(&view).combine(a, b, combined);
                   view.write(range.offset, combined);
                 });
  }
}

}  // namespace roundel
