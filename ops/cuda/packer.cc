#include "ops/cuda/packer.h"

#include <bit>

namespace roundel::cuda {
namespace {

/// The element size that a transform works on, or 0 for a plain copy.
std::size_t element_bytes(const Transform& transform) {
  switch (transform.kind) {
    case Transform::Kind::scale_float16:
    case Transform::Kind::scale_bfloat16: return 2;
    case Transform::Kind::scale_float32:
    case Transform::Kind::ordered_float32: return 4;
    case Transform::Kind::scale_float64:
    case Transform::Kind::ordered_float64: return 8;
    case Transform::Kind::count_not_finite:
    case Transform::Kind::checksum: return transform.width;
    case Transform::Kind::none: break;
  }
  return 0;
}

/// The widest load or store, up to 8 bytes, that is aligned at every address of the copy.
std::size_t widest_access(const TensorView& view, Range range, const std::byte* flat) {
  std::size_t bits = sizeof(std::uint64_t) | std::bit_cast<std::uintptr_t>(flat) |
                     view.alignment_bits() | range.offset | range.size;
  if (!view.dense()) bits |= view.run();
  return std::size_t{1} << std::countr_zero(bits);
}

}  // namespace

Packer::Packer(Gpu& gpu, Stream stream, Direction direction, std::byte* flat, Transform transform)
    : gpu_(gpu),
      stream_(stream),
      args_{.flat = flat, .is_pack = direction == Direction::pack, .transform = transform} {}

Packer& Packer::add(const BufferList& tensors, Range range, std::size_t offset) {
  tensors.for_each(range, [&](const TensorView& view, Range within, std::size_t done) {
    if (view.data() != nullptr) add(view, within, offset + done);
  });
  return *this;
}

void Packer::launch() {
  if (args_.tiles != 0) check(gpu_.plugin().launch(args_, stream_));
  args_.tiles = args_.region_count = args_.axis_count = 0;
}

Packer& Packer::add(const TensorView& view, Range range, std::size_t offset) {
  const std::size_t axes = view.dense() ? 0 : 1 + view.axes().size();
  if (args_.region_count == args_.regions.size() || args_.axis_count + axes > args_.axes.size()) {
    launch();
  }
  std::size_t width = element_bytes(args_.transform);
  if (width == 0) width = widest_access(view, range, args_.flat + offset);

  // The casts are safe: a buffer has at most 1 GiB, and a tensor at most 64 dimensions.
  args_.regions[args_.region_count++] = {
      .tensor = view.dense() ? view.data() + range.offset : view.data(),
      .skip = range.offset,
      .offset = static_cast<std::uint32_t>(offset),
      .size = static_cast<std::uint32_t>(range.size),
      .first_tile = args_.tiles,
      .first_axis = static_cast<std::uint16_t>(args_.axis_count),
      .axes = static_cast<std::uint8_t>(axes),
      .width = static_cast<std::uint8_t>(width)};
  args_.tiles += static_cast<std::uint32_t>((range.size + kTileBytes - 1) / kTileBytes);
  if (view.dense()) return *this;
  args_.axes[args_.axis_count++] = {view.run() / width, static_cast<std::int64_t>(width)};
  for (const auto& [extent, stride] : view.axes())
    args_.axes[args_.axis_count++] = {extent, stride};
  return *this;
}

}  // namespace roundel::cuda
