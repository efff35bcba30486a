#pragma once

#include <roundel.h>

#include <span>
#include <string_view>
#include <vector>

#include "bindings/c/versioned.h"
#include "runtime/engine.h"

// Converts the arguments of the C API to the runtime's types, and refuses invalid ones.
namespace roundel {

template <typename T>
std::span<const T> to_span(const T* items, std::size_t count, std::string_view argument) {
  if (count == 0) return {};
  return {&required(items, argument), count};
}

std::vector<Rank> to_ranks(roundel_ranks ranks);
Timeout to_timeout(double seconds);
/// A null `name` gives an empty one.
std::string_view to_name(const char* name, std::string_view argument);

/// These five take a tensor that has come from `read_versioned`.
TensorType to_type(const roundel_tensor& tensor);
/// Like `to_type`, but reuses the memory of `type`.
void read_type(const roundel_tensor& tensor, TensorType& type);
/// `type` must be `to_type(tensor)`.
TensorView to_view(const roundel_tensor& tensor, const TensorType& type);
/// Refuses a tensor that has another type. `what` names it in the error.
TensorView checked_view(const roundel_tensor& tensor, const TensorType& expected, const char* what);
/// Refuses a tensor whose elements share memory.
void check_writable(const roundel_tensor& tensor, const TensorType& type);
/// The result points into `type`.
roundel_tensor to_c(const TensorType& type, void* data);

Device to_device(roundel_device device, std::int32_t index);
Reduction to_reduction(roundel_op op, double prescale, double postscale);

}  // namespace roundel
