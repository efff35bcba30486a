#include "ops/cuda/packer.h"

#include <bit>

namespace roundel::cuda {
namespace {

/// 0 if the change is to no type in particular.
std::size_t element_bytes(Change::Kind kind) {
  switch (kind) {
    case Change::Kind::scale_float16:
    case Change::Kind::scale_bfloat16: return 2;
    case Change::Kind::scale_float32:
    case Change::Kind::sort_float32: return 4;
    case Change::Kind::scale_float64:
    case Change::Kind::sort_float64: return 8;
    case Change::Kind::none: break;
  }
  return 0;
}

/// The widest access that is aligned wherever the copy goes.
std::size_t widest_access(const TensorView& view, Range range, const std::byte* flat) {
  std::size_t bits = sizeof(std::uint64_t) | std::bit_cast<std::uintptr_t>(flat) |
                     view.alignment_bits() | range.offset | range.size;
  if (!view.dense()) bits |= view.run();
  return std::size_t{1} << std::countr_zero(bits);
}

}  // namespace

Packer::Packer(Gpu& gpu, Direction direction, std::byte* flat, Change change)
    : gpu_(gpu), moves_{.flat = flat, .packs = direction == Direction::pack, .change = change} {}

Packer& Packer::add(const BufferList& tensors, Range range, std::size_t offset) {
  tensors.for_each(range, [&](const TensorView& view, Range within, std::size_t done) {
    if (view.data() != nullptr) add_stretch(view, within, offset + done);
  });
  return *this;
}

void Packer::launch() {
  if (moves_.tiles != 0) check(gpu_.plugin().launch(moves_));
  moves_.tiles = moves_.stretch_count = moves_.axis_count = 0;
}

void Packer::add_stretch(const TensorView& view, Range range, std::size_t offset) {
  const std::size_t axes = view.dense() ? 0 : 1 + view.axes().size();
  if (moves_.stretch_count == moves_.stretches.size() ||
      moves_.axis_count + axes > moves_.axes.size()) {
    launch();
  }
  std::size_t width = element_bytes(moves_.change.kind);
  if (width == 0) width = widest_access(view, range, moves_.flat + offset);

  // A buffer has at most 1 GiB, and a tensor at most 64 dimensions.
  moves_.stretches[moves_.stretch_count++] = {
      .tensor = view.dense() ? view.data() + range.offset : view.data(),
      .skip = range.offset,
      .offset = static_cast<std::uint32_t>(offset),
      .size = static_cast<std::uint32_t>(range.size),
      .first_tile = moves_.tiles,
      .first_axis = static_cast<std::uint16_t>(moves_.axis_count),
      .axes = static_cast<std::uint8_t>(axes),
      .width = static_cast<std::uint8_t>(width)};
  moves_.tiles += static_cast<std::uint32_t>((range.size + kTileBytes - 1) / kTileBytes);
  if (view.dense()) return;
  moves_.axes[moves_.axis_count++] = {view.run() / width, static_cast<std::int64_t>(width)};
  for (const auto& [extent, stride] : view.axes())
    moves_.axes[moves_.axis_count++] = {extent, stride};
}

}  // namespace roundel::cuda
