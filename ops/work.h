#pragma once

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/descriptor.h"
#include "base/tensor_view.h"

struct CUevent_st;  // NOLINT(readability-identifier-naming): as cuda.h names it.

namespace roundel {

/// Returns dense memory for the output with this index, or null.
using Allocator = std::function<void*(std::size_t index, const TensorType& type)>;

/// The device and stream synchronization of an operation on CUDA tensors.
struct GpuWork {
  int ordinal = 0;
  /// The caller's stream.
  void* stream = nullptr;
  /// The stream on which the memory from `allocate` becomes usable.
  void* allocation_stream = nullptr;
  /// Whether the operation was added to a CUDA graph, instead of being run.
  bool is_captured = false;
  /// Recorded on the caller's stream at submission. The tensors may be used after it.
  std::shared_ptr<CUevent_st> ready;
  /// Recorded at launch. The outputs are complete after it.
  std::shared_ptr<CUevent_st> done;
};

/// Most operations have one tensor, whose view is stored without a heap allocation.
using Views = boost::container::small_vector<TensorView, 1>;

/// The tensors of one operation on this rank.
///
/// A tensor that has a part for each member is given either whole, or as those parts. Its entry in
/// `inputs` or `outputs` is then empty, as it is where this member has no such tensor.
struct Work {
  SharedDescriptor descriptor;
  Views inputs;
  Views outputs;
  /// allgather, alltoall: if set, it provides the outputs once their sizes are known.
  Allocator allocate;
  /// alltoall: if not null, gets the number of rows that came from each member.
  std::int64_t* received_splits = nullptr;
  /// Set if this operation failed on this rank alone, while the rest of its batch went ahead.
  std::optional<Error> failure;
  GpuWork gpu;
  /// Empty, or for each tensor, the part of each member.
  std::vector<TensorView> input_parts;
  std::vector<TensorView> output_parts;
  /// Whether writing the outputs could change inputs that have not been read yet.
  bool copies_inputs = false;
  /// For a receive from any rank: gets the sender.
  Rank* source = nullptr;
};

/// Selects one tensor's parts from `Work::input_parts` or `Work::output_parts`.
inline std::span<const TensorView> parts_of(std::span<const TensorView> all, std::size_t tensor,
                                            std::size_t members) {
  return all.empty() ? all : all.subspan(tensor * members, members);
}

/// The number of rows that a reducescatter gives member `index`. The first members get any extra.
inline std::int64_t reducescatter_rows(std::int64_t rows, std::size_t index, std::size_t members) {
  const auto all = static_cast<std::size_t>(rows);
  return static_cast<std::int64_t>(all / members + (index < all % members ? 1 : 0));
}

/// The same for one input of an operation, which may have splits.
inline std::int64_t shard_rows(const Descriptor& reducescatter, const TensorType& input,
                               std::size_t index, std::size_t members) {
  const std::vector<std::int64_t>& splits = reducescatter.splits;
  return splits.empty() ? reducescatter_rows(input.shape.front(), index, members) : splits[index];
}

}  // namespace roundel
