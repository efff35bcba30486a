#include "bindings/xla/call.h"

#include <span>
#include <string_view>

#include "bindings/xla/failure.h"

namespace roundel::xla {
namespace {

[[noreturn]] void refuse(const std::string& problem) {
  throw Failure(ROUNDEL_INVALID_ARGUMENT, "a compiled collective has " + problem);
}

roundel_dtype to_dtype(DataType type) {
  switch (type) {
    case DataType::boolean: return ROUNDEL_BOOL;
    case DataType::int8: return ROUNDEL_INT8;
    case DataType::int16: return ROUNDEL_INT16;
    case DataType::int32: return ROUNDEL_INT32;
    case DataType::int64: return ROUNDEL_INT64;
    case DataType::uint8: return ROUNDEL_UINT8;
    case DataType::uint16: return ROUNDEL_UINT16;
    case DataType::uint32: return ROUNDEL_UINT32;
    case DataType::uint64: return ROUNDEL_UINT64;
    case DataType::float16: return ROUNDEL_FLOAT16;
    case DataType::bfloat16: return ROUNDEL_BFLOAT16;
    case DataType::float32: return ROUNDEL_FLOAT32;
    case DataType::float64: return ROUNDEL_FLOAT64;
    case DataType::complex64: return ROUNDEL_COMPLEX64;
    case DataType::complex128: return ROUNDEL_COMPLEX128;
    default: refuse("an array of XLA's type " + std::to_string(static_cast<int>(type)));
  }
}

/// Leaves out the token, which only gives the call its place in the program's order.
std::vector<roundel_tensor> tensors_of(const Buffers& list) {
  std::vector<roundel_tensor> tensors;
  for (const Buffer* buffer : std::span(list.buffers, static_cast<std::size_t>(list.count))) {
    if (buffer->type == DataType::token) continue;
    roundel_tensor tensor = ROUNDEL_TENSOR_INIT;
    tensor.data = buffer->data;
    tensor.dtype = to_dtype(buffer->type);
    tensor.ndim = static_cast<std::int32_t>(buffer->rank);
    tensor.shape = buffer->shape;
    tensors.push_back(tensor);
  }
  return tensors;
}

const void* attribute(const Frame& frame, std::string_view name, AttributeKind kind) {
  const Attributes& all = frame.attributes;
  for (std::int64_t i = 0; i < all.count; ++i) {
    if (std::string_view(all.names[i]->data, all.names[i]->size) == name && all.kinds[i] == kind) {
      return all.values[i];
    }
  }
  refuse("no attribute " + std::string(name));
}

std::string text(const Frame& frame, std::string_view name) {
  const auto& value = *static_cast<const Text*>(attribute(frame, name, AttributeKind::string));
  return {value.data, value.size};
}

template <typename Number, DataType kType>
Number scalar(const Frame& frame, std::string_view name) {
  const auto& found = *static_cast<const Scalar*>(attribute(frame, name, AttributeKind::scalar));
  if (found.type != kType) refuse("the wrong type of attribute " + std::string(name));
  return *static_cast<const Number*>(found.value);
}

constexpr auto kInteger = scalar<std::int32_t, DataType::int32>;
constexpr auto kReal = scalar<double, DataType::float64>;

}  // namespace

Call::Call(const Frame& frame)
    : name_(text(frame, "name")),
      timeout_(kReal(frame, "timeout")),
      inputs_(tensors_of(frame.arguments)),
      outputs_(tensors_of(frame.results)) {
  request_.collective = kInteger(frame, "collective");
  request_.process_set = kInteger(frame, "process_set");
  request_.name = name_.c_str();
  request_.op = kInteger(frame, "op");
  request_.prescale = kReal(frame, "prescale");
  request_.postscale = kReal(frame, "postscale");
  request_.root = kInteger(frame, "peer");
  request_.count = inputs_.size();
  request_.inputs = inputs_.data();
  request_.outputs = outputs_.data();
  request_.context = this;
  request_.allocate = [](void* self, std::size_t index, const roundel_tensor* output) {
    return static_cast<Call*>(self)->memory_for(index, *output);
  };
}

void Call::run() {
  const roundel_status status = roundel_run(&request_, timeout_);
  // Also after a success, since the runtime needs no memory for an output without rows.
  if (misfit_ && status != ROUNDEL_INTERRUPTED) {
    throw Failure(ROUNDEL_MISMATCH, describe(*misfit_), name_);
  }
  if (status != ROUNDEL_OK) throw Failure(*roundel_last_error());
}

/// XLA fixed the shapes when it compiled, before the other ranks had said how many rows they give.
void* Call::memory_for(std::size_t index, const roundel_tensor& output) {
  const roundel_tensor& compiled = outputs_[index];
  if (compiled.shape[0] == output.shape[0]) return compiled.data;
  misfit_ = {.compiled = compiled.shape[0], .given = output.shape[0]};
  return nullptr;
}

std::string Call::describe(Rows misfit) const {
  std::string message = request_.collective == ROUNDEL_ALLGATHER ? "allgather" : "alltoall";
  if (!name_.empty()) message += " \"" + name_ + '"';
  return message + ": rank " + std::to_string(roundel_rank()) + " has compiled it for " +
         std::to_string(misfit.compiled) + " rows, but " + std::to_string(misfit.given) +
         " came. Under jit, all ranks must give the same number of rows";
}

}  // namespace roundel::xla
