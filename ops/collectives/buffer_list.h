#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "base/tensor_view.h"
#include "ops/kernels/copy.h"

namespace roundel {

struct Range {
  std::size_t offset = 0;
  std::size_t size = 0;

  /// The subrange that starts after `skip` bytes and has at most `max_bytes`. It may be empty.
  [[nodiscard]] Range part(std::size_t skip, std::size_t max_bytes) const {
    skip = std::min(skip, size);
    return {.offset = offset + skip, .size = std::min(max_bytes, size - skip)};
  }
};

/// Ranges of several tensors, addressed as one contiguous buffer. This implements tensor fusion
/// without a fusion buffer: bytes are copied directly between the tensors and the transport.
class BufferList {
 public:
  BufferList() = default;
  /// Each range starts at a multiple of `alignment`, a power of two. The padding has no memory.
  explicit BufferList(std::size_t alignment) : alignment_(alignment) {}

  /// `view` must outlive the list.
  void append(const TensorView& view, Range range) {
    if (range.size == 0) return;
    if (const std::size_t gap = -size_ & (alignment_ - 1); gap != 0) {
      static const TensorView discard;
      size_ += gap;
      pieces_.push_back({.view = &discard, .range = {0, gap}, .end = size_});
    }
    size_ += range.size;
    pieces_.push_back({.view = &view, .range = range, .end = size_});
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Range part(std::size_t skip, std::size_t max_bytes) const {
    return Range{.offset = 0, .size = size_}.part(skip, max_bytes);
  }

  /// Calls `visit(view, range within the view, offset within range)` for each tensor in `range`.
  template <typename Visit>
  void for_each(Range range, Visit visit) const {
    auto piece = piece_at(range.offset);
    for (std::size_t done = 0; done < range.size; ++piece) {
      const Range within =
          piece->range.part(range.offset + done - piece->start(), range.size - done);
      visit(*piece->view, within, done);
      done += within.size;
    }
  }

  /// Returns the address of `range` if it lies within one dense tensor, and otherwise null.
  [[nodiscard]] std::byte* find_dense(Range range) const {
    const auto piece = piece_at(range.offset);
    if (range.size == 0 || range.offset + range.size > piece->end || !piece->view->dense()) {
      return nullptr;
    }
    return piece->view->data() + piece->range.offset + (range.offset - piece->start());
  }

  void read(std::size_t offset, std::span<std::byte> into, Cache cache = Cache::use) const {
    for_each({offset, into.size()}, [&](const TensorView& view, Range range, std::size_t done) {
      if (!view.dense()) return view.read(range.offset, into.subspan(done, range.size));
      kernels::copy({view.data() + range.offset, range.size}, &into[done], cache);
    });
  }

  void write(std::size_t offset, std::span<const std::byte> from, Cache cache = Cache::use) const {
    for_each({offset, from.size()}, [&](const TensorView& view, Range range, std::size_t done) {
      if (!view.dense()) return view.write(range.offset, from.subspan(done, range.size));
      kernels::copy(from.subspan(done, range.size), view.data() + range.offset, cache);
    });
  }

 private:
  struct Piece {
    const TensorView* view;
    Range range;
    /// The offset in the list at which this piece ends.
    std::size_t end;

    [[nodiscard]] std::size_t start() const { return end - range.size; }
  };

  [[nodiscard]] std::vector<Piece>::const_iterator piece_at(std::size_t offset) const {
    return std::ranges::upper_bound(pieces_, offset, {}, &Piece::end);
  }

  std::vector<Piece> pieces_;
  std::size_t size_ = 0;
  std::size_t alignment_ = 1;
};

inline std::size_t total_size(std::span<const BufferList> lists) {
  std::size_t total = 0;
  for (const BufferList& list : lists) total += list.size();
  return total;
}

inline std::size_t max_size(std::span<const BufferList> lists) {
  return std::ranges::max_element(lists, {}, &BufferList::size)->size();
}

}  // namespace roundel
