#include "bindings/c/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "base/limits.h"

namespace roundel {
namespace {

static_assert(ROUNDEL_FLOAT8_E8M0FNU == static_cast<int>(DType::last));
static_assert(ROUNDEL_BIT_XOR == static_cast<int>(ReduceOp::last));
static_assert(ROUNDEL_CUDA == static_cast<int>(Device::last));

/// Also refuses an unknown dtype.
std::span<const std::int64_t> checked_shape(const roundel_tensor& tensor) {
  if (tensor.dtype < 0 || tensor.dtype > static_cast<int>(DType::last)) {
    throw invalid_argument("dtype ", tensor.dtype, " is unknown");
  }
  const auto dimensions = static_cast<std::size_t>(tensor.ndim);
  if (dimensions > limits::kDimensions) {
    throw invalid_argument("a tensor has ", tensor.ndim, " dimensions; the limit is ",
                           limits::kDimensions);
  }
  return to_span(tensor.shape, dimensions, "a tensor's shape");
}

}  // namespace

std::vector<Rank> to_ranks(roundel_ranks ranks) {
  const auto given = to_span(ranks.ranks, ranks.count, "ranks");
  return {given.begin(), given.end()};
}

Timeout to_timeout(double seconds) {
  if (seconds == ROUNDEL_NO_TIMEOUT) return std::nullopt;
  if (std::isnan(seconds) || seconds < 0) {
    throw invalid_argument("timeout is ", seconds, "; it must be a number of seconds, 0 or more");
  }
  return timeout_from_seconds(seconds);
}

std::string_view to_name(const char* name, std::string_view argument) {
  if (name == nullptr) return {};
  const std::string_view text(name, ::strnlen(name, limits::kNameBytes + 1));
  if (text.size() <= limits::kNameBytes) return text;
  throw invalid_argument(argument, " \"", text.substr(0, 40), "...\" is longer than ",
                         limits::kNameBytes, " bytes");
}

void read_type(const roundel_tensor& tensor, TensorType& type) {
  const auto shape = checked_shape(tensor);
  type.dtype = static_cast<DType>(tensor.dtype);
  type.shape.assign(shape.begin(), shape.end());
  type.check();
}

void check_writable(const roundel_tensor& tensor, const TensorType& type) {
  if (tensor.strides == nullptr || type.bytes() == 0) return;
  for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
    if (type.shape[axis] > 1 && tensor.strides[axis] == 0) {
      throw invalid_argument("cannot write to a tensor whose elements share memory (dimension ",
                             axis, " has stride 0); make a copy first");
    }
  }
}

TensorType to_type(const roundel_tensor& tensor) {
  TensorType type;
  read_type(tensor, type);
  return type;
}

TensorView checked_view(const roundel_tensor& tensor, const TensorType& expected,
                        const char* what) {
  const auto shape = checked_shape(tensor);
  if (static_cast<DType>(tensor.dtype) != expected.dtype ||
      !std::ranges::equal(shape, expected.shape)) {
    throw invalid_argument(what, " is ", static_cast<DType>(tensor.dtype), " ", bracketed(shape),
                           " but must be ", expected.dtype, " ", bracketed(expected.shape));
  }
  return to_view(tensor, expected);
}

TensorView to_view(const roundel_tensor& tensor, const TensorType& type) {
  if (tensor.data == nullptr && type.bytes() != 0) throw invalid_argument("a tensor has no data");
  return {tensor.data, type, {tensor.strides, tensor.strides != nullptr ? type.shape.size() : 0}};
}

roundel_tensor to_c(const TensorType& type, void* data) {
  roundel_tensor tensor = ROUNDEL_TENSOR_INIT;
  // Claim the oldest size, since a program of any age may copy this struct and pass it back.
  tensor.struct_size = Versions<roundel_tensor>::kSizes.front();
  tensor.data = data;
  tensor.dtype = static_cast<roundel_dtype>(type.dtype);
  tensor.ndim = static_cast<std::int32_t>(type.shape.size());
  tensor.shape = type.shape.data();
  return tensor;
}

Device to_device(roundel_device device, std::int32_t index) {
  if (device < 0 || device > ROUNDEL_CUDA) {
    throw invalid_argument("device ", device, " is not CPU or CUDA");
  }
  if (device == ROUNDEL_CUDA && index < 0) throw invalid_argument("device_index is ", index);
  return static_cast<Device>(device);
}

Reduction to_reduction(roundel_op op, double prescale, double postscale) {
  if (op < 0 || op > ROUNDEL_BIT_XOR) {
    throw invalid_argument("op ", op,
                           " is not Average, Sum, Adasum, Min, Max, Product or a bitwise op");
  }
  return {static_cast<ReduceOp>(op), prescale, postscale};
}

}  // namespace roundel
