#include "bindings/tensorflow/call.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace roundel::tf {
namespace {

/// Returns the data of an input, after checking that it has `count` elements.
const void* fixed_input(Context* context, int index, std::int64_t count) {
  const Owned<Tensor> tensor = input_of(context, index);
  if (api().elements(tensor.get()) == count) return api().data(tensor.get());
  throw OpError(Code::invalid_argument,
                "name, timeout, prescale_factor and postscale_factor must be scalars");
}

}  // namespace

Owned<Tensor> input_of(Context* context, int index) {
  Tensor* tensor = nullptr;
  checked(api().input, context, index, &tensor);
  return Owned<Tensor>(tensor);
}

void* allocate_output(Context* context, int index, std::span<const std::int64_t> shape) {
  const DataType type = api().output_type(context, index);
  const std::size_t bytes = dense_bytes(to_dtype(type), shape);
  const Owned<Tensor> tensor(checked(api().allocate_output, context, index, type, shape.data(),
                                     static_cast<int>(shape.size()), bytes));
  return api().data(tensor.get());
}

Owned<Tensor> forward_input(Context* context, int first, int index, const roundel_tensor& input,
                            TensorList& outputs) {
  const int candidate = first + index;
  Owned<Tensor> output(checked(api().forward_or_allocate_output, context, &candidate, 1, index,
                               input.shape, input.ndim, nullptr));
  outputs.add(api().data(output.get()), input.dtype, input.ndim,
              [&](int axis) { return input.shape[axis]; });
  return output;
}

std::pair<double, double> read_factors(Context* context) {
  const auto* factors = static_cast<const double*>(fixed_input(context, kDetailsInput, 2));
  return {factors[0], factors[1]};
}

double read_number(Context* context, int index) {
  return *static_cast<const double*>(fixed_input(context, index, 1));
}

std::string read_text(Context* context, int index) {
  const auto* text = static_cast<const TString*>(fixed_input(context, index, 1));
  return {api().string_data(text), api().string_size(text)};
}

std::span<const roundel_tensor> read_inputs(Context* context, int first, TensorList& list) {
  for (int index = first; index < api().count_inputs(context); ++index) {
    const Owned<Tensor> input = input_of(context, index);
    list.add(api().data(input.get()), to_dtype(api().type(input.get())),
             api().dimensions(input.get()),
             [&](int axis) { return api().dimension(input.get(), axis); });
  }
  return list.finish();
}

void write_number(Context* context, int index, std::int32_t value) {
  *static_cast<std::int32_t*>(allocate_output(context, index, {})) = value;
}

Call::Call(const Node& node, Context* context)
    : context_(context),
      name_(read_text(context, kKeyInput)),
      timeout_(read_number(context, kTimeoutInput)) {
  if (name_.empty()) name_ = node.default_name;
  request_.collective = node.collective;
  request_.process_set = node.process_set;
  request_.name = name_.c_str();
  request_.op = node.op;
  request_.root = node.root;
  set_allocator<&Call::allocate>(request_, *this);

  const int first = first_tensor_input(node.collective);
  const std::span<const roundel_tensor> inputs = read_inputs(context, first, inputs_);
  switch (node.collective) {
    case ROUNDEL_ALLREDUCE:
      std::tie(request_.prescale, request_.postscale) = read_factors(context);
      [[fallthrough]];
    case ROUNDEL_BROADCAST:
    case ROUNDEL_RECV: forward_inputs(inputs, first); break;
    case ROUNDEL_REDUCESCATTER:
      std::tie(request_.prescale, request_.postscale) = read_factors(context);
      allocate_shards(inputs);
      break;
    case ROUNDEL_ALLTOALL: read_splits(); break;
    default: break;
  }
  request_.count = inputs.size();
  request_.inputs = inputs.data();
  request_.outputs = outputs_.finish().data();
}

void Call::read_splits() {
  const Owned<Tensor> splits = input_of(context_, kDetailsInput);
  if (const std::int64_t count = api().elements(splits.get()); count != 0) {
    request_.splits = static_cast<const std::int64_t*>(api().data(splits.get()));
    request_.split_count = static_cast<std::size_t>(count);
  }
  const auto members = static_cast<std::int64_t>(process_set_size(request_.process_set));
  request_.received_splits =
      static_cast<std::int64_t*>(allocate_output(context_, 1, {&members, 1}));
}

void Call::forward_inputs(std::span<const roundel_tensor> inputs, int first) {
  for (int index = 0; const roundel_tensor& input : inputs) {
    forward_input(context_, first, index++, input, outputs_);
  }
}

/// Allocates this rank's part of each result of a reducescatter.
void Call::allocate_shards(std::span<const roundel_tensor> inputs) {
  const std::vector<std::int32_t> ranks = process_set_ranks(request_.process_set);
  const auto members = static_cast<std::int64_t>(ranks.size());
  const std::int64_t member = std::ranges::find(ranks, roundel_rank()) - ranks.begin();
  for (int index = 0; const roundel_tensor& input : inputs) {
    std::vector<std::int64_t> shape(input.shape, input.shape + input.ndim);
    // A scalar, or a rank outside the set, is left for the runtime to reject.
    if (!shape.empty()) shape[0] = shape[0] / members + (member < shape[0] % members ? 1 : 0);
    outputs_.add(allocate_output(context_, index++, shape), input.dtype, input.ndim,
                 [&](int axis) { return shape[static_cast<std::size_t>(axis)]; });
  }
}

void* Call::allocate(std::size_t index, const roundel_tensor& output) {
  return allocate_output(context_, static_cast<int>(index), shape_of(output));
}

}  // namespace roundel::tf
