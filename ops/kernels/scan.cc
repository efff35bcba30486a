#include "ops/kernels/scan.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <cstring>
#include <vector>

#include "base/text.h"

namespace roundel::kernels {
namespace {

constexpr std::size_t kChunkBytes = std::size_t{64} << 10;

/// Passes the range to `visit` in chunks, which are copies only if the view is strided.
template <typename Visit>
void for_each_chunk(const TensorView& view, std::size_t begin, std::size_t end, Visit visit) {
  std::vector<std::byte> copy(view.dense() ? 0 : std::min(kChunkBytes, end - begin));
  for (std::size_t at = begin; at < end; at += kChunkBytes) {
    const std::size_t size = std::min(kChunkBytes, end - at);
    if (!view.dense()) view.read(at, std::span(copy).first(size));
    visit(std::span<const std::byte>(view.dense() ? view.data() + at : copy.data(), size));
  }
}

/// Whether the elements fill one block of memory in some order, as with channels last.
bool is_permuted_block(const TensorView& view) {
  std::vector<TensorView::Axis> axes(view.axes().begin(), view.axes().end());
  std::ranges::sort(axes, {}, &TensorView::Axis::stride);
  std::size_t covered = view.run();
  for (const auto& [extent, stride] : axes) {
    if (std::cmp_not_equal(stride, covered)) return false;
    covered *= extent;
  }
  return true;
}

}  // namespace

bool is_finite(const TensorView& view, const TensorType& type, int headroom) {
  const std::optional<FloatBits> format = FloatBits::of(type.dtype);
  if (!format || type.bytes() == 0) return true;
  const std::uint64_t exponent = format->infinity() >> format->fraction;
  const std::uint64_t limit = (exponent - std::min(exponent, static_cast<std::uint64_t>(headroom)))
                              << format->fraction;

  // Each word holds one or more elements. Adding `bias` to an element's magnitude carries into its
  // sign bit exactly if the magnitude reaches the limit. Compilers vectorize this on any target.
  const std::uint64_t lanes = ~std::uint64_t{0} / (~std::uint64_t{0} >> (64 - format->total));
  const std::uint64_t signs = lanes << (format->total - 1);
  const std::uint64_t bias = signs - limit * lanes;
  std::uint64_t carries = 0;
  const auto visit = [&](std::span<const std::byte> bytes) {
    std::uint64_t found = 0;
    const auto add = [&](std::size_t at, std::size_t size) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes.data() + at, size);
      found |= (word & ~signs) + bias;
    };
    const std::size_t words = bytes.size() / sizeof(found);
    for (std::size_t word = 0; word < words; ++word) add(word * sizeof(found), sizeof(found));
    add(words * sizeof(found), bytes.size() % sizeof(found));
    carries |= found;
  };
  for_each_chunk(is_permuted_block(view) ? TensorView(view.data(), type) : view, 0, type.bytes(),
                 visit);
  return (carries & signs) == 0;
}

std::uint64_t checksum(const TensorView& view, std::size_t begin, std::size_t end) {
  std::size_t hash = 0;
  for_each_chunk(view, begin, end, [&](std::span<const std::byte> bytes) {
    boost::hash_combine(hash, std::hash<std::string_view>()(as_text(bytes)));
  });
  return hash;
}

}  // namespace roundel::kernels
