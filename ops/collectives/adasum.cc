#include "ops/collectives/adasum.h"

#include <optional>
#include <unordered_map>

#include "ops/collectives/rounds.h"
#include "ops/kernels/adasum.h"

namespace roundel {
namespace {

/// Two neighbouring blocks of members, each of which has one result so far, from one member's side.
struct Pairing {
  bool is_first;
  std::size_t source;
  /// More than one if the other block is larger, which the last of a team may not be.
  std::vector<std::size_t> targets;
};

std::optional<Pairing> find_pairing(const Team& team, std::size_t block) {
  const std::size_t mine = team.me & ~(block - 1);
  const std::size_t theirs = mine ^ block;
  if (theirs >= team.size()) return std::nullopt;
  const auto size_of_block = [&](std::size_t first) {
    return std::min(block, team.size() - first);
  };
  Pairing pairing{mine < theirs, theirs + (team.me - mine) % size_of_block(theirs)};
  for (std::size_t i = team.me - mine; i < size_of_block(theirs); i += size_of_block(mine)) {
    pairing.targets.push_back(theirs + i);
  }
  return pairing;
}

/// Calls `visit(view, range of the view, first block's bytes, second block's)` for all of
/// `tensors`.
template <typename Visit>
void stream_pairs(const Team& team, const Pairing& pairing, const BufferList& tensors,
                  Visit visit) {
  Rounds rounds(team, 1);
  for (std::size_t offset = 0; offset < tensors.size(); offset += rounds.slot_bytes()) {
    const Range chunk = tensors.part(offset, rounds.slot_bytes());
    rounds.begin();
    std::span<const std::byte> first = rounds.fill(0, tensors, chunk);
    for (const std::size_t target : pairing.targets) rounds.send(target, 0, chunk.size);
    rounds.expect(pairing.source, 0, chunk.size);
    std::span<const std::byte> second = rounds.exchange().front().bytes;
    if (!pairing.is_first) std::swap(first, second);
    tensors.for_each(chunk, [&](const TensorView& view, Range range, std::size_t done) {
      visit(view, range, first.subspan(done, range.size), second.subspan(done, range.size));
    });
  }
}

}  // namespace

/// The weights depend on all of a tensor. Sending it twice spares a copy of the partner's.
void adasum(const Team& team, DType dtype, const BufferList& tensors) {
  std::vector<std::byte> blended;
  for (std::size_t block = 1; block < team.size(); block *= 2) {
    const std::optional<Pairing> pairing = find_pairing(team, block);
    if (!pairing) continue;
    std::unordered_map<const TensorView*, kernels::Adasum> sums;
    stream_pairs(team, *pairing, tensors, [&](const TensorView& view, Range, auto a, auto b) {
      sums.try_emplace(&view, dtype).first->second.measure(a, b);
    });
    stream_pairs(team, *pairing, tensors, [&](const TensorView& view, Range range, auto a, auto b) {
      blended.resize(range.size);
      sums.at(&view).blend(a, b, blended);
      view.write(range.offset, blended);
    });
  }
}

}  // namespace roundel
