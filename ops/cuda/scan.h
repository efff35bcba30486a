#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ops/cuda/packer.h"

namespace roundel::cuda {

/// Lends out the sums that scans accumulate on the GPU, and their copies in pinned memory. All of
/// it is allocated up front, because an allocation may wait for the device. Thread-safe.
class ScanMemory : NonMovable {
 public:
  static constexpr std::size_t kBlockBytes = 4096;

  explicit ScanMemory(std::shared_ptr<Gpu> gpu);

  [[nodiscard]] Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] std::byte* device() const { return device_; }
  [[nodiscard]] std::byte* host() const { return host_; }

  /// Returns the offset of a block, or nothing if all are in use.
  std::optional<std::size_t> take();
  /// The block is lent again only after `last_use`.
  void give_back(std::size_t offset, Event last_use);

 private:
  std::shared_ptr<Gpu> gpu_;
  std::byte* device_ = nullptr;
  std::byte* host_ = nullptr;
  std::mutex mutex_;
  std::deque<std::pair<std::size_t, Event>> free_;
};

/// Computes one number for each of several tensors on a stream. The host never waits for it, but
/// asks later whether the results have come. Not thread-safe.
class Scan : NonMovable {
 public:
  Scan(std::shared_ptr<ScanMemory> memory, Stream stream);
  ~Scan();

  /// The result is the number of elements that are not finite.
  void add_finite_test(const TensorView& view, const TensorType& type);
  /// The result is a hash of the range, whatever the tensor's layout.
  void add_checksum(const TensorView& view, DType dtype, Range range);
  /// Enqueues what has been added, so that later work on the stream may overwrite those tensors.
  void flush();
  /// Nothing may be added afterwards.
  void close();

  [[nodiscard]] bool is_done() const;
  /// Once done: the results in the order of adding, or nothing if `ScanMemory` ran out.
  [[nodiscard]] std::optional<std::vector<std::uint64_t>> results() const;

 private:
  void add(const Transform& transform, const TensorView& view, Range range);
  /// Returns the offset of the next result, which is zero on the GPU.
  std::optional<std::size_t> next_slot();
  void copy_block(Packer::Direction direction, std::size_t offset);

  std::shared_ptr<ScanMemory> memory_;
  Stream stream_;
  std::vector<std::size_t> blocks_;
  std::size_t count_ = 0;
  bool is_incomplete_ = false;
  Transform transform_;
  std::unique_ptr<Packer> packer_;
  Event done_;
};

}  // namespace roundel::cuda
