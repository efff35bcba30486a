#include "bindings/tensorflow/gradients.h"

#include <cstring>
#include <memory>
#include <vector>

#include "bindings/common/graph_reducer.h"

namespace roundel::tf {
namespace {

/// In a graph, the nodes of one round have the same name scope.
GraphReducer& reducer_of(const Node& node, Context* context) {
  const std::string key = read_text(context, kKeyInput);
  const std::string& path = node.default_name;
  return GraphReducer::named(node.process_set, key.empty() ? path.substr(0, path.rfind('/')) : key);
}

/// Eager ops give their round a number. In a graph the input is 0, and the run identifies it.
GraphReducer::RoundId round_of(Context* context, int input) {
  const auto number = static_cast<std::int64_t>(read_number(context, input));
  return number != 0 ? number : api().step_id(context);
}

}  // namespace

void hand_over_gradients(const Node& node, Context* context) {
  enum : std::uint8_t { kFactors = kDetailsInput, kRound, kLayout };
  TensorList inputs;
  TensorList outputs;
  GraphGradients gradients{.layout = read_text(context, kLayout),
                           .inputs = read_inputs(context, kFirstReadyGradient, inputs)};
  gradients.reduction.op = node.op;
  gradients.reduction.compression = node.compression;
  std::tie(gradients.reduction.prescale, gradients.reduction.postscale) = read_factors(context);

  // If another node fails, TensorFlow frees its tensors while the reducer may still use them.
  const auto memory = std::make_shared<std::vector<Owned<Tensor>>>();
  for (int index = 0; const roundel_tensor& input : gradients.inputs) {
    memory->push_back(forward_input(context, kFirstReadyGradient, index, input, outputs));
    memory->push_back(input_of(context, kFirstReadyGradient + index++));
  }
  gradients.outputs = outputs.finish();
  reducer_of(node, context).ready(round_of(context, kRound), gradients, memory);
}

void agree_on_gradients(const Node& node, Context* context) {
  const std::vector<GraphReducer::Wanted> wanted =
      reducer_of(node, context).agree(round_of(context, kDetailsInput));
  const std::array<std::int64_t, 2> shape{std::ssize(wanted), 2};
  std::ranges::copy(wanted, static_cast<GraphReducer::Wanted*>(allocate_output(context, 0, shape)));
}

void finish_gradients(const Node& node, Context* context) {
  enum : std::uint8_t { kRound = kDetailsInput, kGuard, kIsLossScaled, kLayout, kRates };
  const int count = api().count_outputs(context);
  const Owned<Tensor> rates = input_of(context, kRates);
  TensorList parameters;
  const GraphStep step{
      .guard = static_cast<std::int64_t>(read_number(context, kGuard)),
      .is_loss_scaled = read_number(context, kIsLossScaled) != 0,
      .learning_rates = {static_cast<const double*>(api().data(rates.get())),
                         static_cast<std::size_t>(api().elements(rates.get()))},
      .layout = read_text(context, kLayout),
      .parameters = read_inputs(context, kFirstFinishedGradient + count, parameters)};
  reducer_of(node, context).finish(round_of(context, kRound), step);
  for (int index = 0; index < count; ++index) {
    const Owned<Tensor> result = input_of(context, kFirstFinishedGradient + index);
    checked(api().set_output, context, index, result.get());
  }
}

}  // namespace roundel::tf
