#include "ops/cuda/scan.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "ops/kernels/float_bits.h"

namespace roundel::cuda {
namespace {

constexpr std::size_t kBlocks = 512;
constexpr std::size_t kSlotsPerBlock = ScanMemory::kBlockBytes / sizeof(std::uint64_t);
/// The size of a `CopyRegion` has 32 bits.
constexpr std::size_t kMaxRegionBytes = std::size_t{1} << 30;

std::uint8_t width_of(DType dtype) {
  return static_cast<std::uint8_t>(size_of(dtype) / (is_complex(dtype) ? 2 : 1));
}

}  // namespace

ScanMemory::ScanMemory(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {
  check(gpu_->plugin().allocate(kBlocks * kBlockBytes, device_));
  check(gpu_->plugin().allocate_pinned(kBlocks * kBlockBytes, host_));
  for (std::size_t block = 0; block < kBlocks; ++block)
    free_.emplace_back(block * kBlockBytes, nullptr);
}

std::optional<std::size_t> ScanMemory::take() {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) return std::nullopt;
  const auto [offset, last_use] = free_.front();
  if (last_use && !gpu_->is_complete(last_use)) return std::nullopt;
  free_.pop_front();
  return offset;
}

void ScanMemory::give_back(std::size_t offset, Event last_use) {
  const std::scoped_lock lock(mutex_);
  free_.emplace_back(offset, std::move(last_use));
}

Scan::Scan(std::shared_ptr<ScanMemory> memory, Stream stream)
    : memory_(std::move(memory)), stream_(stream) {}

Scan::~Scan() {
  try {
    const Event last_use = done_ ? done_ : memory_->gpu().record(stream_);
    for (const std::size_t offset : blocks_) memory_->give_back(offset, last_use);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the GPU has failed, so its memory is of no use.
  }
}

void Scan::add_finite_test(const TensorView& view, const TensorType& type) {
  const auto format = kernels::FloatBits::of(type.dtype);
  add({.kind = Transform::Kind::count_not_finite,
       .width = width_of(type.dtype),
       .infinity = format ? format->infinity() : 0},
      view, {0, format ? type.bytes() : 0});
}

void Scan::add_checksum(const TensorView& view, DType dtype, Range range) {
  add({.kind = Transform::Kind::checksum, .width = width_of(dtype)}, view, range);
}

void Scan::flush() {
  if (packer_) packer_->launch();
}

void Scan::close() {
  flush();
  packer_.reset();
  for (const std::size_t offset : blocks_) copy_block(Packer::Direction::unpack, offset);
  done_ = memory_->gpu().record(stream_);
}

bool Scan::is_done() const {
  return done_ && memory_->gpu().is_complete(done_);
}

std::optional<std::vector<std::uint64_t>> Scan::results() const {
  if (is_incomplete_) return std::nullopt;
  std::vector<std::uint64_t> values(blocks_.size() * kSlotsPerBlock);
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    std::memcpy(&values[i * kSlotsPerBlock], memory_->host() + blocks_[i], ScanMemory::kBlockBytes);
  }
  values.resize(count_);
  return values;
}

void Scan::add(const Transform& transform, const TensorView& view, Range range) {
  const std::optional<std::size_t> slot = next_slot();
  if (!slot || range.size == 0) return;
  if (!packer_ || transform != transform_) {
    flush();
    transform_ = transform;
    packer_ = std::make_unique<Packer>(memory_->gpu(), stream_, Packer::Direction::pack,
                                       memory_->device(), transform);
  }
  for (std::size_t done = 0; done < range.size; done += kMaxRegionBytes) {
    packer_->add(view, {range.offset + done, std::min(range.size - done, kMaxRegionBytes)}, *slot);
  }
}

std::optional<std::size_t> Scan::next_slot() {
  if (!is_incomplete_ && count_ == blocks_.size() * kSlotsPerBlock) {
    const std::optional<std::size_t> offset = memory_->take();
    is_incomplete_ = !offset;
    if (offset) {
      std::memset(memory_->host() + blocks_.emplace_back(*offset), 0, ScanMemory::kBlockBytes);
      copy_block(Packer::Direction::pack, *offset);
    }
  }
  if (is_incomplete_) return std::nullopt;
  return blocks_.back() + count_++ % kSlotsPerBlock * sizeof(std::uint64_t);
}

/// Packing copies from the host to the device.
void Scan::copy_block(Packer::Direction direction, std::size_t offset) {
  const TensorView block(memory_->host() + offset, {DType::uint8, {ScanMemory::kBlockBytes}});
  Packer(memory_->gpu(), stream_, direction, memory_->device())
      .add(block, {0, ScanMemory::kBlockBytes}, offset)
      .launch();
}

}  // namespace roundel::cuda
