#include "bindings/tensorflow/call.h"

#include <algorithm>
#include <span>

namespace roundel::tf {
namespace {

Owned<Tensor> input_of(Context* context, int index) {
  Tensor* tensor = nullptr;
  checked(api().input, context, index, &tensor);
  return Owned<Tensor>(tensor);
}

template <typename Element>
std::span<const Element> elements_of(const Owned<Tensor>& tensor) {
  return {static_cast<const Element*>(api().data(tensor.get())),
          static_cast<std::size_t>(api().elements(tensor.get()))};
}

/// The data of an input that must have `count` elements.
const void* fixed_input(Context* context, int index, std::int64_t count) {
  const Owned<Tensor> tensor = input_of(context, index);
  if (api().elements(tensor.get()) == count) return api().data(tensor.get());
  throw Failure(Code::invalid_argument,
                "name, timeout, prescale_factor and postscale_factor must be scalars");
}

std::string read_key(Context* context) {
  const auto* key = static_cast<const TString*>(fixed_input(context, kKeyInput, 1));
  return {api().string_data(key), api().string_size(key)};
}

void* allocate_output(Context* context, int index, std::span<const std::int64_t> shape) {
  const DataType type = api().output_type(context, index);
  std::size_t bytes = roundel_dtype_size(to_dtype(type));
  for (const std::int64_t extent : shape) bytes *= static_cast<std::size_t>(extent);
  const Owned<Tensor> tensor(checked(api().allocate_output, context, index, type, shape.data(),
                                     static_cast<int>(shape.size()), bytes));
  return api().data(tensor.get());
}

}  // namespace

double read_number(Context* context, int index) {
  return *static_cast<const double*>(fixed_input(context, index, 1));
}

void write_number(Context* context, int index, std::int32_t value) {
  *static_cast<std::int32_t*>(allocate_output(context, index, {})) = value;
}

std::vector<std::int32_t> ranks_of(std::int32_t process_set) {
  std::size_t count = 0;
  check(roundel_process_set_ranks(process_set, nullptr, 0, &count));
  std::vector<std::int32_t> ranks(count);
  check(roundel_process_set_ranks(process_set, ranks.data(), ranks.size(), &count));
  return ranks;
}

Call::Call(const Node& node, Context* context)
    : context_(context), name_(read_key(context)), timeout_(read_number(context, kTimeoutInput)) {
  if (name_.empty()) name_ = node.default_name;
  request_.collective = node.collective;
  request_.process_set = node.process_set;
  request_.name = name_.c_str();
  request_.op = node.op;
  request_.root = node.root;
  request_.context = this;
  request_.allocate = [](void* self, std::size_t index, const roundel_tensor* output) -> void* {
    try {
      return allocate_output(static_cast<Call*>(self)->context_, static_cast<int>(index),
                             {output->shape, static_cast<std::size_t>(output->ndim)});
    } catch (const std::exception&) {
      return nullptr;  // For which the runtime has an error that names the operation.
    }
  };

  const int first = first_tensor_input(node.collective);
  read_tensors(first);
  switch (node.collective) {
    case ROUNDEL_ALLREDUCE: read_factors(); [[fallthrough]];
    case ROUNDEL_BROADCAST:
    case ROUNDEL_RECV: reuse_inputs(first); break;
    case ROUNDEL_REDUCESCATTER:
      read_factors();
      allocate_shares();
      break;
    case ROUNDEL_ALLTOALL: read_splits(); break;
    default: break;
  }
  request_.count = inputs_.size();
  request_.inputs = inputs_.data();
  request_.outputs = outputs_.data();
}

void Call::read_tensors(int first) {
  for (int index = first; index < api().count_inputs(context_); ++index) {
    const Owned<Tensor> tensor = input_of(context_, index);
    roundel_tensor input = ROUNDEL_TENSOR_INIT;
    input.data = api().data(tensor.get());
    input.dtype = to_dtype(api().type(tensor.get()));
    input.ndim = api().dimensions(tensor.get());
    std::vector<std::int64_t>& shape = shapes_.emplace_back();
    for (int axis = 0; axis < input.ndim; ++axis) {
      shape.push_back(api().dimension(tensor.get(), axis));
    }
    input.shape = shape.data();
    inputs_.push_back(input);
  }
}

void Call::read_factors() {
  const auto* factors = static_cast<const double*>(fixed_input(context_, kDetailsInput, 2));
  request_.prescale = factors[0];
  request_.postscale = factors[1];
}

void Call::read_splits() {
  if (const auto splits = elements_of<std::int64_t>(input_of(context_, kDetailsInput));
      !splits.empty()) {
    request_.splits = splits.data();
    request_.split_count = splits.size();
  }
  const auto members = static_cast<std::int64_t>(ranks_of(request_.process_set).size());
  request_.received_splits =
      static_cast<std::int64_t*>(allocate_output(context_, 1, {&members, 1}));
}

/// An input that nothing else refers to, as most gradients are, becomes the output.
void Call::reuse_inputs(int first) {
  for (const roundel_tensor& input : inputs_) {
    const auto index = static_cast<int>(outputs_.size());
    const int candidate = first + index;
    const Owned<Tensor> output(checked(api().forward_or_allocate_output, context_, &candidate, 1,
                                       index, input.shape, input.ndim, nullptr));
    add_output(input, api().data(output.get()));
  }
}

void Call::allocate_shares() {
  const std::vector<std::int32_t> ranks = ranks_of(request_.process_set);
  const auto members = static_cast<std::int64_t>(ranks.size());
  const std::int64_t place = std::ranges::find(ranks, roundel_rank()) - ranks.begin();
  for (const roundel_tensor& input : inputs_) {
    auto& shape = shapes_.emplace_back(input.shape, input.shape + input.ndim);
    // The runtime refuses a scalar, and a rank that is no member.
    if (!shape.empty()) shape[0] = shape[0] / members + (place < shape[0] % members ? 1 : 0);
    void* const data = allocate_output(context_, static_cast<int>(outputs_.size()), shape);
    add_output(input, data).shape = shape.data();
  }
}

roundel_tensor& Call::add_output(const roundel_tensor& input, void* data) {
  roundel_tensor& output = outputs_.emplace_back(input);
  output.data = data;
  return output;
}

}  // namespace roundel::tf
