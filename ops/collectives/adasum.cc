#include "ops/collectives/collectives.h"

#include <functional>
#include <optional>
#include <unordered_map>

#include "ops/collectives/messages.h"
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

std::optional<Pairing> find_pairing(std::size_t me, std::size_t members, std::size_t block) {
  const std::size_t mine = me & ~(block - 1);
  const std::size_t theirs = mine ^ block;
  if (theirs >= members) return std::nullopt;
  const auto size_of_block = [&](std::size_t first) { return std::min(block, members - first); };
  Pairing pairing{mine < theirs, theirs + (me - mine) % size_of_block(theirs)};
  for (std::size_t i = me - mine; i < size_of_block(theirs); i += size_of_block(mine)) {
    pairing.targets.push_back(theirs + i);
  }
  return pairing;
}

using Bytes = std::span<const std::byte>;
/// Takes a chunk of the tensors, a copy of this member's bytes there, and the partner's bytes.
using ChunkHandler = std::function<void(Range, Bytes own, Bytes theirs)>;

void exchange_on_host(const RankGroup& group, const Pairing& pairing, const BufferList& tensors,
                      const ChunkHandler& handle) {
  Rounds rounds(group, 1);
  for (std::size_t offset = 0; offset < tensors.size(); offset += rounds.slot_bytes()) {
    const Range chunk = tensors.part(offset, rounds.slot_bytes());
    rounds.begin();
    const Bytes own = rounds.fill(0, tensors, chunk);
    for (const std::size_t target : pairing.targets) rounds.send(target, 0, chunk.size);
    rounds.receive(pairing.source, 0, chunk.size);
    handle(chunk, own, rounds.exchange().front().bytes);
  }
}

void exchange_between_hosts(const CollectiveContext& context, const Pairing& pairing,
                            const BufferList& tensors, const ChunkHandler& handle) {
  Messages messages(context);
  const std::size_t step = context.fabric().network->capacity();
  for (std::size_t offset = 0; offset < tensors.size(); offset += step) {
    const Range chunk = tensors.part(offset, step);
    messages.clear();
    const Bytes own = messages.stage(tensors.select(chunk));
    for (const std::size_t target : pairing.targets) messages.send(target, own);
    messages.receive(pairing.source, chunk.size);
    handle(chunk, own, messages.wait().front().bytes);
  }
}

/// Exchanges the tensors and calls `visit(view, range, first block's bytes, second block's bytes)`.
template <typename Visit>
void stream_pairs(const CollectiveContext& context, const Pairing& pairing,
                  const BufferList& tensors, Visit visit) {
  const auto handle = [&](Range chunk, Bytes first, Bytes second) {
    if (!pairing.is_first) std::swap(first, second);
    tensors.for_each(chunk, [&](const TensorView& view, Range range, std::size_t done) {
      visit(view, range, first.subspan(done, range.size), second.subspan(done, range.size));
    });
  };
  context.spans_hosts() ? exchange_between_hosts(context, pairing, tensors, handle)
                        : exchange_on_host(context.local_group(), pairing, tensors, handle);
}

}  // namespace

/// The weights depend on the whole tensor. Sending it twice avoids storing the partner's tensor.
void adasum(const CollectiveContext& context, DType dtype, const BufferList& tensors) {
  std::vector<std::byte> combined;
  const std::size_t members = context.ranks().size();
  for (std::size_t block = 1; block < members; block *= 2) {
    const std::optional<Pairing> pairing = find_pairing(context.own_member(), members, block);
    if (!pairing) continue;
    std::unordered_map<const TensorView*, kernels::Adasum> sums;
    stream_pairs(context, *pairing, tensors, [&](const TensorView& view, Range, auto a, auto b) {
      sums.try_emplace(&view, dtype).first->second.accumulate(a, b);
    });
    stream_pairs(context, *pairing, tensors,
                 [&](const TensorView& view, Range range, auto a, auto b) {
                   combined.resize(range.size);
                   sums.at(&view).combine(a, b, combined);
                   view.write(range.offset, combined);
                 });
  }
}

}  // namespace roundel
