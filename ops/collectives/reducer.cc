#include "ops/collectives/reducer.h"

#include <array>
#include <utility>

namespace roundel {

std::vector<DType> dtypes_of(Works works) {
  std::vector<DType> dtypes;
  for (const Work* work : works) {
    for (const TensorType& type : work->descriptor->tensors) {
      if (std::ranges::find(dtypes, type.dtype) == dtypes.end()) dtypes.push_back(type.dtype);
    }
  }
  return dtypes;
}

template <typename ReduceInto>
void Reducer::for_each_run(Range range, const BufferList& own, ReduceInto reduce_into) const {
  outputs_.for_each(range, [&](const TensorView& view, Range within, std::size_t done) {
    const std::byte* const mine = own.find_dense({range.offset + done, within.size});
    if (mine != nullptr && view.dense()) {
      return reduce_into({view.data() + within.offset, within.size}, mine, done);
    }
    alignas(kCacheLine) std::array<std::byte, 4096> memory{};
    for (std::size_t skip = 0; skip < within.size; skip += memory.size()) {
      const std::span scratch(memory.data(), within.part(skip, memory.size()).size);
      own.read(range.offset + done + skip, scratch);
      reduce_into(scratch, scratch.data(), done + skip);
      view.write(within.offset + skip, scratch);
    }
  });
}

void Reducer::reduce(const Reduction& reduction, Range range, const LocalInput& own,
                     std::span<const Received> others) {
  // For a smaller range, locating the next round's bytes costs more than prefetching saves.
  constexpr std::size_t kMinPrefetchBytes = 4096;
  const auto own_index =
      std::ranges::lower_bound(others, own.member, {}, &Received::member) - others.begin();
  for_each_run(
      range, own.bytes, [&](std::span<std::byte> into, const std::byte* mine, std::size_t at) {
        const Range ahead = own.bytes.part(range.offset + range.size + at, into.size());
        const bool prefetch =
            own.prefetch_next && ahead.size == into.size() && ahead.size >= kMinPrefetchBytes;
        sources_.clear();
        for (const Received& received : others) sources_.push_back(&received.bytes[at]);
        sources_.insert(sources_.begin() + own_index, mine);
        kernels::reduce(dtype_, reduction,
                        {.sources = {sources_.data(), sources_.size()},
                         .into = into,
                         .joined_count = joined_count_,
                         .next = prefetch ? own.bytes.find_dense(ahead) : nullptr});
      });
}

void Reducer::reduce_and_refill(const Reduction& reduction, Range range, const LocalInput& own,
                                std::byte* outbox) {
  // For a shorter run, locating the next bytes costs more than a single pass saves.
  constexpr std::size_t kMinRefillBytes = 8192;
  const Range next = own.bytes.part(range.offset + range.size, range.size);
  std::size_t refilled = 0;
  const auto refill_up_to = [&](std::size_t end) {
    if (end > refilled) own.bytes.read(next.offset + refilled, {outbox + refilled, end - refilled});
  };
  for_each_run(
      range, own.bytes, [&](std::span<std::byte> into, const std::byte* mine, std::size_t at) {
        std::array<const std::byte*, 2> sources{mine, outbox + at};
        if (own.member != 0) std::swap(sources.front(), sources.back());
        const kernels::Operands operands{
            .sources = sources, .into = into, .joined_count = joined_count_};
        const Range ahead = next.part(at, into.size());
        const bool may_refill = ahead.size == into.size() && ahead.size >= kMinRefillBytes;
        const std::byte* const from = may_refill ? own.bytes.find_dense(ahead) : nullptr;
        if (from == nullptr) return kernels::reduce(dtype_, reduction, operands);
        refill_up_to(at);
        kernels::reduce_and_refill(dtype_, reduction, operands, {.from = from, .to = outbox + at});
        refilled = at + into.size();
      });
  refill_up_to(next.size);
}

}  // namespace roundel
