#pragma once

#include <roundel.h>

#include <boost/container/small_vector.hpp>
#include <exception>
#include <functional>
#include <span>
#include <vector>

#include "bindings/common/error.h"

// The parts from which each binding builds a `roundel_request`.
namespace roundel {

/// The tensors of a request, with storage for their shapes and strides. One input and one output
/// of up to four dimensions need no heap memory, which keeps small calls fast.
class TensorList {
 public:
  /// Adds a dense tensor. `extent(axis)` gives the size of each dimension.
  template <typename Extent>
  void add(void* data, roundel_dtype dtype, std::int32_t ndim, Extent extent) {
    for (std::int32_t axis = 0; axis < ndim; ++axis) numbers_.push_back(extent(axis));
    tensors_.push_back({sizeof(roundel_tensor), data, dtype, ndim, nullptr, nullptr});
  }

  /// Adds a strided tensor. `stride(axis)` is in bytes.
  template <typename Extent, typename Stride>
  void add(void* data, roundel_dtype dtype, std::int32_t ndim, Extent extent, Stride stride) {
    add(data, dtype, ndim, extent);
    for (std::int32_t axis = 0; axis < ndim; ++axis) numbers_.push_back(stride(axis));
    tensors_.back().strides = numbers_.data();  // Marks the tensor as strided for `finish`.
  }

  [[nodiscard]] bool empty() const { return tensors_.empty(); }

  /// Returns the tensors, which are valid until the next `add`. An empty list has null data.
  std::span<const roundel_tensor> finish() {
    if (empty()) return {};
    const std::int64_t* next = numbers_.data();
    for (roundel_tensor& tensor : tensors_) {
      tensor.shape = std::exchange(next, next + tensor.ndim);
      if (tensor.strides != nullptr) tensor.strides = std::exchange(next, next + tensor.ndim);
    }
    return {tensors_.data(), tensors_.size()};
  }

 private:
  boost::container::small_vector<roundel_tensor, 2> tensors_;
  /// Each tensor's shape, followed by its strides if it has any.
  boost::container::small_vector<std::int64_t, 16> numbers_;
};

inline std::span<const std::int64_t> shape_of(const roundel_tensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}

inline std::size_t dense_bytes(roundel_dtype dtype, std::span<const std::int64_t> shape) {
  std::size_t bytes = roundel_dtype_size(dtype);
  for (const std::int64_t extent : shape) bytes *= static_cast<std::size_t>(extent);
  return bytes;
}

/// Makes `owner` the request's context, and `kAllocate(owner, index, output)` its allocator. If the
/// allocator throws, the runtime gets null and reports an error that names the operation.
template <auto kAllocate, typename Owner>
void set_allocator(roundel_request& request, Owner& owner) {
  request.context = &owner;
  request.allocate = [](void* context, std::size_t index, const roundel_tensor* output) -> void* {
    try {
      return std::invoke(kAllocate, *static_cast<Owner*>(context), index, *output);
    } catch (const std::exception&) {
      return nullptr;
    }
  };
}

inline std::size_t process_set_size(std::int32_t id) {
  std::size_t size = 0;
  throw_if_failed(roundel_process_set_ranks(id, nullptr, 0, &size));
  return size;
}

/// Returns the members in ascending order.
inline std::vector<std::int32_t> process_set_ranks(std::int32_t id) {
  std::size_t size = process_set_size(id);
  std::vector<std::int32_t> ranks(size);
  throw_if_failed(roundel_process_set_ranks(id, ranks.data(), ranks.size(), &size));
  return ranks;
}

}  // namespace roundel
