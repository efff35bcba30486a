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

Reducer::Reducer(DType dtype, const BufferList& outputs, std::size_t absent)
    : dtype_(dtype), outputs_(outputs), absent_(absent) {}

void Reducer::reduce(const Reduction& reduction, Range range, const Own& own,
                     std::span<const Rounds::Arrival> others) {
  // For less, finding the next round's bytes costs more than fetching them ahead saves.
  constexpr std::size_t kLeastToFetch = 4096;
  const auto own_place =
      std::ranges::lower_bound(others, own.member, {}, &Rounds::Arrival::member) - others.begin();
  const auto reduce_into = [&](std::span<std::byte> into, const std::byte* mine, std::size_t from) {
    const Range ahead = own.bytes.part(range.offset + range.size + from, into.size());
    const bool fetches = own.goes_on && ahead.size == into.size() && ahead.size >= kLeastToFetch;
    sources_.clear();
    for (const Rounds::Arrival& arrival : others) sources_.push_back(&arrival.bytes[from]);
    sources_.insert(sources_.begin() + own_place, mine);
    kernels::reduce(dtype_, reduction,
                    {.sources = sources_,
                     .into = into,
                     .absent = absent_,
                     .next = fetches ? own.bytes.find_dense(ahead) : nullptr});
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
