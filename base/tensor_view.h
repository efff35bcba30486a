#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/descriptor.h"

namespace roundel {

/// A tensor's memory, in any layout, addressed as if it were dense and row-major. Ranks may lay
/// the same tensor out differently, and none needs a dense copy of it. It owns nothing.
class TensorView {
 public:
  struct Axis {
    std::size_t extent;
    std::ptrdiff_t stride;
    bool operator==(const Axis&) const = default;
  };

  /// A view of no memory, which drops what is written to it.
  TensorView() = default;
  /// `strides` are in bytes; none means dense and row-major.
  TensorView(void* data, const TensorType& type, std::span<const std::int64_t> strides = {});

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Whether byte `offset` is at `data() + offset`.
  [[nodiscard]] bool dense() const { return data_ != nullptr && axes_.empty(); }
  /// The length of the stretches that are adjacent in memory.
  [[nodiscard]] std::size_t run() const { return run_; }
  /// How the runs are placed, innermost axis first, with neighbouring axes merged where possible.
  [[nodiscard]] std::span<const Axis> axes() const { return axes_; }
  /// A multiple of a power of two just if every run begins at one.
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
