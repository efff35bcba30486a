#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/non_movable.h"
#include "base/tensor_view.h"
#include "ops/kernels/copy.h"
#include "ops/transport/staging.h"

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

/// Cuts `range` into `parts` at multiples of a cache line, and returns `count` parts from `index`
/// on.
inline Range slice(Range range, std::size_t index, std::size_t parts, std::size_t count = 1) {
  const std::size_t lines = (range.size + kCacheLine - 1) / kCacheLine;
  const std::size_t size = (lines + parts - 1) / parts * kCacheLine;
  return range.part(index * size, count * size);
}

/// The number of parts of at most `part_bytes` that make up `bytes`.
inline std::size_t count_parts(std::size_t bytes, std::size_t part_bytes) {
  return (bytes + part_bytes - 1) / part_bytes;
}

/// Bytes from another member of a group, which are still in the transport's memory.
struct Received {
  std::size_t member;
  std::span<const std::byte> bytes;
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

  void append(const BufferList& other, Range range) {
    other.for_each(range, [this](const TensorView& view, Range within, std::size_t /*done*/) {
      append(view, within);
    });
  }

  /// Returns a list of only the bytes in `range`.
  [[nodiscard]] BufferList select(Range range) const {
    BufferList selection;
    selection.append(*this, range);
    return selection;
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Range whole() const { return {.offset = 0, .size = size_}; }
  [[nodiscard]] Range part(std::size_t skip, std::size_t max_bytes) const {
    return whole().part(skip, max_bytes);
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

  /// `from` must have the same size.
  void write(const BufferList& from, Cache cache = Cache::use) const {
    from.for_each(whole(), [&](const TensorView& view, Range range, std::size_t done) {
      if (view.dense()) return write(done, {view.data() + range.offset, range.size}, cache);
      std::array<std::byte, 4096> memory{};
      for (std::size_t skip = 0; skip < range.size; skip += memory.size()) {
        const std::span scratch(memory.data(), range.part(skip, memory.size()).size);
        view.read(range.offset + skip, scratch);
        write(done + skip, scratch);
      }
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

/// Memory that can stand in for a tensor.
class Scratch : NonMovable {
 public:
  explicit Scratch(std::size_t bytes)
      : memory_(::operator new(bytes)),
        view_(memory_.get(), {DType::uint8, {static_cast<std::int64_t>(bytes)}}) {}

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] BufferList list(Range range) const {
    BufferList list;
    list.append(view_, range);
    return list;
  }

 private:
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  TensorView view_;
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
