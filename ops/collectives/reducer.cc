#include "ops/collectives/reducer.h"

#include <array>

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

void Reducer::reduce(const Reduction& reduction, Range range, const LocalInput& own,
                     std::span<const Received> others) {
  // For a smaller range, locating the next round's bytes costs more than prefetching saves.
  constexpr std::size_t kMinPrefetchBytes = 4096;
  const auto own_index =
      std::ranges::lower_bound(others, own.member, {}, &Received::member) - others.begin();
  const auto reduce_into = [&](std::span<std::byte> into, const std::byte* mine, std::size_t from) {
    const Range ahead = own.bytes.part(range.offset + range.size + from, into.size());
    const bool prefetch =
        own.prefetch_next && ahead.size == into.size() && ahead.size >= kMinPrefetchBytes;
    sources_.clear();
    for (const Received& received : others) sources_.push_back(&received.bytes[from]);
    sources_.insert(sources_.begin() + own_index, mine);
    kernels::reduce(dtype_, reduction,
                    {.sources = sources_,
                     .into = into,
                     .joined_count = joined_count_,
                     .next = prefetch ? own.bytes.find_dense(ahead) : nullptr});
  };

  outputs_.for_each(range, [&](const TensorView& view, Range within, std::size_t done) {
    const std::byte* const mine = own.bytes.find_dense({range.offset + done, within.size});
    if (mine != nullptr && view.dense()) {
      return reduce_into({view.data() + within.offset, within.size}, mine, done);
    }
    alignas(kCacheLine) std::array<std::byte, 4096> memory{};
    for (std::size_t skip = 0; skip < within.size; skip += memory.size()) {
      const std::span scratch(memory.data(), within.part(skip, memory.size()).size);
      own.bytes.read(range.offset + done + skip, scratch);
      reduce_into(scratch, scratch.data(), done + skip);
      view.write(within.offset + skip, scratch);
    }
  });
}

}  // namespace roundel
