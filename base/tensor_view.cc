#include "base/tensor_view.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace roundel {
namespace {

/// Passes common element sizes as compile-time constants, so that memcpy becomes a single move.
template <typename Body>
void with_constant_size(std::size_t size, Body body) {
  switch (size) {
    case 1: return body(std::integral_constant<std::size_t, 1>());
    case 2: return body(std::integral_constant<std::size_t, 2>());
    case 4: return body(std::integral_constant<std::size_t, 4>());
    case 8: return body(std::integral_constant<std::size_t, 8>());
    default: return body(size);
  }
}

std::ptrdiff_t displacement(std::size_t steps, std::ptrdiff_t stride) {
  return static_cast<std::ptrdiff_t>(steps) * stride;
}

}  // namespace

TensorView::TensorView(void* data, const TensorType& type, std::span<const std::int64_t> strides)
    : data_(static_cast<std::byte*>(data)), run_(type.bytes()) {
  if (strides.empty() || run_ == 0) return;
  run_ = size_of(type.dtype);
  for (std::size_t dimension = strides.size(); dimension-- > 0;) {
    const Axis axis{static_cast<std::size_t>(type.shape[dimension]), strides[dimension]};
    if (axis.extent == 1) continue;
    if (axes_.empty() && axis.stride == displacement(run_, 1)) {
      run_ *= axis.extent;
    } else if (!axes_.empty() &&
               axis.stride == displacement(axes_.back().extent, axes_.back().stride)) {
      axes_.back().extent *= axis.extent;
    } else {
      axes_.push_back(axis);
    }
  }
}

std::size_t TensorView::size() const {
  std::size_t bytes = run_;
  for (const Axis& axis : axes_) bytes *= axis.extent;
  return bytes;
}

std::span<std::byte> TensorView::extent() const {
  if (data_ == nullptr) return {};
  std::byte* begin = data_;
  std::byte* end = data_ + run_;
  for (const Axis& axis : axes_) {
    (axis.stride < 0 ? begin : end) += displacement(axis.extent - 1, axis.stride);
  }
  return {begin, end};
}

std::size_t TensorView::alignment_bits() const {
  auto bits = reinterpret_cast<std::uintptr_t>(data_);
  for (const Axis& axis : axes_) bits |= static_cast<std::size_t>(axis.stride);
  return bits;
}

/// Calls `copy(address, position in the range, length)` for each contiguous part of a range.
template <typename Copy>
void TensorView::walk(std::size_t offset, std::size_t size, Copy copy) const {
  if (size == 0 || data_ == nullptr) return;
  if (axes_.empty()) return copy(data_ + offset, 0, size);

  const Axis inner = axes_.front();
  for (std::size_t done = 0; done < size;) {
    const std::size_t run = (offset + done) / run_;
    const std::size_t within = (offset + done) % run_;
    std::byte* address = data_;
    std::size_t rest = run;
    for (const Axis& axis : axes_) {
      address += displacement(rest % axis.extent, axis.stride);
      rest /= axis.extent;
    }
    if (within != 0 || size - done < run_) {
      const std::size_t length = std::min(run_ - within, size - done);
      copy(address + within, done, length);
      done += length;
      continue;
    }
    const std::size_t runs = std::min(inner.extent - run % inner.extent, (size - done) / run_);
    with_constant_size(run_, [=](auto length) {
      for (std::size_t i = 0; i < runs; ++i) {
        copy(address + displacement(i, inner.stride), done + i * length, length);
      }
    });
    done += runs * run_;
  }
}

void TensorView::read(std::size_t offset, std::span<std::byte> into) const {
  walk(offset, into.size(), [into](const std::byte* address, std::size_t position, auto length) {
    std::memcpy(into.data() + position, address, length);
  });
}

void TensorView::write(std::size_t offset, std::span<const std::byte> from) const {
  walk(offset, from.size(), [from](std::byte* address, std::size_t position, auto length) {
    std::memcpy(address, from.data() + position, length);
  });
}

}  // namespace roundel
