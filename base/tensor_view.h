#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/descriptor.h"

namespace roundel {

/// A non-owning view of a tensor in any memory layout, addressed as if it were dense and row-major.
/// This lets ranks lay the same tensor out differently without making dense copies.
class TensorView {
 public:
  struct Axis {
    std::size_t extent;
    std::ptrdiff_t stride;
    bool operator==(const Axis&) const = default;
  };

  /// Makes a view without memory, which discards what is written to it.
  TensorView() = default;
  /// `strides` are in bytes; none means dense and row-major.
  TensorView(void* data, const TensorType& type, std::span<const std::int64_t> strides = {});

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Whether byte `offset` is at `data() + offset`.
  [[nodiscard]] bool dense() const { return data_ != nullptr && axes_.empty(); }
  /// The bytes of all elements.
  [[nodiscard]] std::size_t size() const;
  /// The memory from the tensor's lowest byte to its highest, with any gaps.
  [[nodiscard]] std::span<std::byte> extent() const;
  /// The length in bytes of each contiguous run of the tensor.
  [[nodiscard]] std::size_t run() const { return run_; }
  /// The axes along which the runs repeat, innermost first. Adjacent axes are merged where
  /// possible.
  [[nodiscard]] std::span<const Axis> axes() const { return axes_; }
  /// The bitwise OR of the address and all strides. Every run is aligned to a power of two exactly
  /// if this value is.
  [[nodiscard]] std::size_t alignment_bits() const;

  void read(std::size_t offset, std::span<std::byte> into) const;
  void write(std::size_t offset, std::span<const std::byte> from) const;

  bool operator==(const TensorView&) const = default;

 private:
  template <typename Copy>
  void walk(std::size_t offset, std::size_t size, Copy copy) const;

  std::byte* data_ = nullptr;
  std::size_t run_ = 0;
  std::vector<Axis> axes_;
};

}  // namespace roundel
