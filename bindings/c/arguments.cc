#include "bindings/c/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <optional>
#include <unordered_map>

#include "base/limits.h"
#include "runtime/checks.h"

namespace roundel {
namespace {

static_assert(ROUNDEL_FLOAT8_E8M0FNU == static_cast<int>(DType::last));
static_assert(ROUNDEL_PRODUCT == static_cast<int>(ReduceOp::product));
static_assert(ROUNDEL_CUDA == static_cast<int>(Device::last));

Kind to_kind(roundel_collective collective) {
  switch (collective) {
    case ROUNDEL_ALLREDUCE: return Kind::allreduce;
    case ROUNDEL_ALLGATHER: return Kind::allgather;
    case ROUNDEL_BROADCAST: return Kind::broadcast;
    case ROUNDEL_ALLTOALL: return Kind::alltoall;
    case ROUNDEL_REDUCESCATTER: return Kind::reducescatter;
    case ROUNDEL_BARRIER: return Kind::barrier;
    case ROUNDEL_SEND:
    case ROUNDEL_RECV: return Kind::send_recv;
    default: throw invalid_argument("collective ", collective, " is unknown");
  }
}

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

void read_device(const roundel_request& request, Descriptor& descriptor, Work& work) {
  const bool has_tensors = moves_data(descriptor.kind);
  if (to_device(request.device, has_tensors ? request.device_index : 0) == Device::cpu ||
      !has_tensors)
    return;
  // 2 is cudaStreamPerThread, which would mean a different stream on the library's threads.
  void* const allocation_stream =
      request.allocation_stream != nullptr ? request.allocation_stream : request.stream;
  if (reinterpret_cast<std::uintptr_t>(allocation_stream) == 2 &&
      has_uneven_rows(descriptor.kind)) {
    throw invalid_argument("its stream cannot be the per-thread default stream; create one");
  }
  descriptor.device = Device::cuda;
  work.gpu = {.ordinal = request.device_index,
              .stream = request.stream,
              .allocation_stream = allocation_stream};
}

/// Copies only the fields that this collective uses, so that the others cannot cause a mismatch.
void read_parameters(const roundel_request& request, Rank rank, Descriptor& descriptor) {
  if (reduces(descriptor.kind)) {
    descriptor.reduction = to_reduction(request.op, request.prescale, request.postscale);
  } else if (descriptor.kind == Kind::broadcast) {
    descriptor.root = request.root;
  } else if (descriptor.kind == Kind::send_recv) {
    descriptor.root = request.collective == ROUNDEL_SEND ? rank : request.root;
    descriptor.members = {std::min(rank, request.root), std::max(rank, request.root)};
  } else if (descriptor.kind == Kind::alltoall && request.splits != nullptr) {
    descriptor.splits.assign(request.splits, request.splits + request.split_count);
  }
}

/// Catches tied weights, which would be reduced twice. The caller must avoid any other overlap.
void check_distinct(const Work& work, const Descriptor& descriptor) {
  if (!reduces(descriptor.kind) || work.outputs.size() < 2) return;
  std::unordered_map<const std::byte*, std::size_t> index_of;
  for (std::size_t index = 0; index < work.outputs.size(); ++index) {
    if (descriptor.tensors[index].bytes() == 0) continue;
    const auto [earlier, is_new] = index_of.emplace(work.outputs[index].data(), index);
    if (is_new) continue;
    throw invalid_argument("tensors ", earlier->second + 1, " and ", index + 1,
                           " of the group would be written to the same memory; list it once");
  }
}

/// Returns the view of a tensor that must have the type `expected`.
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

void read_outputs(const roundel_request& request, const Descriptor& descriptor,
                  const ProcessSet& set, Rank rank, Work& work) {
  if (has_uneven_rows(descriptor.kind)) {
    if (request.allocate == nullptr) throw invalid_argument("allocate is null");
    work.allocate = [allocate = request.allocate, context = request.context](
                        std::size_t index, const TensorType& type) {
      const roundel_tensor output = to_c(type, nullptr);
      return allocate(context, index, &output);
    };
    if (descriptor.kind == Kind::alltoall) work.received_splits = request.received_splits;
    return;
  }
  if (request.collective == ROUNDEL_SEND) {
    // A send is the root of an in-place broadcast, so it writes nothing.
    work.outputs = work.inputs;
    return;
  }
  if (request.outputs == nullptr && descriptor.kind != Kind::reducescatter) {
    for (std::size_t i = 0; i < request.count; ++i) {
      check_writable(read_versioned(request.inputs, i, "inputs"), descriptor.tensors[i]);
    }
    work.outputs = work.inputs;
    return;
  }
  for (std::size_t i = 0; i < request.count; ++i) {
    const roundel_tensor output = read_versioned(request.outputs, i, "outputs");
    const TensorType& input = descriptor.tensors[i];
    std::optional<TensorType> share;
    if (descriptor.kind == Kind::reducescatter) share = scattered_type(input, set, rank);
    const TensorType& expected = share ? *share : input;
    work.outputs.push_back(checked_view(output, expected, "an output"));
    check_writable(output, expected);
  }
}

void read_request(const roundel_request& request, Engine& engine, Descriptor& descriptor,
                  Task& task) {
  task.set = engine.find_set(request.process_set);
  descriptor.set = task.set->id;
  const std::size_t max = moves_data(descriptor.kind) ? limits::kGroupTensors : 0;
  if (request.count > max) {
    throw invalid_argument("it takes at most ", max, " tensors, not ", request.count);
  }
  descriptor.tensors.resize(request.count);
  for (std::size_t i = 0; i < request.count; ++i) {
    const roundel_tensor input = read_versioned(request.inputs, i, "inputs");
    TensorType& type = descriptor.tensors[i];
    read_type(input, type);
    if (!descriptor.is_plan) task.work.inputs.push_back(to_view(input, type));
  }
  const Rank rank = engine.placement().rank;
  read_parameters(request, rank, descriptor);
  read_device(request, descriptor, task.work);
  check_operation(descriptor, *task.set, rank, /*equal_splits=*/request.splits == nullptr);
  if (descriptor.kind == Kind::send_recv) task.set = subset_of(*task.set, descriptor.members);
  if (descriptor.is_plan) {
    if (request.on_done != nullptr) throw invalid_argument("a plan cannot call on_done");
    return;
  }
  read_outputs(request, descriptor, *task.set, rank, task.work);
  check_distinct(task.work, descriptor);

  if (request.on_done == nullptr) return;
  task.on_done = [on_done = request.on_done, context = request.context](const Error* error) {
    if (error == nullptr) return on_done(context, nullptr);
    const roundel_error view = to_c(*error);
    on_done(context, &view);
  };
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
  if (op < 0 || op > ROUNDEL_PRODUCT) {
    throw invalid_argument("op ", op, " is not Average, Sum, Adasum, Min, Max or Product");
  }
  return {static_cast<ReduceOp>(op), prescale, postscale};
}

Work to_work(const Plan& plan, const roundel_tensor* inputs, const roundel_tensor* outputs,
             Rank rank) try {
  const Descriptor& descriptor = *plan.descriptor;
  Work work;
  for (std::size_t i = 0; i < descriptor.tensors.size(); ++i) {
    work.inputs.push_back(
        checked_view(read_versioned(inputs, i, "inputs"), descriptor.tensors[i], "an input"));
  }
  const roundel_request request{
      .count = descriptor.tensors.size(), .inputs = inputs, .outputs = outputs};
  read_outputs(request, descriptor, *plan.set, rank, work);
  check_distinct(work, descriptor);
  return work;
} catch (const Error& error) {
  throw plan.descriptor->with_label(error);
}

Task to_task(const roundel_request* given, Engine& engine, bool is_plan) {
  const roundel_request request = read_versioned(given, "the request");
  const Kind kind = to_kind(request.collective);
  const std::string_view name = to_name(request.name, "the name");
  Task task;
  task.work.descriptor = engine.descriptor_pool().make([&](Descriptor& descriptor) {
    descriptor.kind = kind;
    descriptor.name = name;
    descriptor.is_plan = is_plan;
    try {
      read_request(request, engine, descriptor, task);
    } catch (const Error& error) {
      throw descriptor.with_label(error);
    }
  });
  return task;
}

}  // namespace roundel
