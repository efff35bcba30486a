#include "bindings/xla/custom_call.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <optional>
#include <vector>

#include "bindings/common/graph_reducer.h"
#include "bindings/common/request.h"

namespace roundel::xla {
namespace {

/// The `roundel_request` for one run of a collective. It points into the custom call.
class Call {
 public:
  explicit Call(const CustomCall& call)
      : name_(call.attributes->text("name")), timeout_(call.attributes->real("timeout")) {
    const Attributes& attributes = *call.attributes;
    request_.count = call.operands.size();
    request_.inputs = call.operands.data();
    request_.outputs = call.results.data();
    request_.collective = attributes.integer("collective");
    request_.process_set = attributes.integer("process_set");
    request_.name = name_.c_str();
    request_.op = attributes.integer("op");
    request_.prescale = attributes.real("prescale");
    request_.postscale = attributes.real("postscale");
    request_.root = attributes.integer("peer");
    request_.device = call.place.device;
    request_.device_index = call.place.index;
    request_.stream = call.place.stream;
    set_allocator<&Call::output_buffer>(request_, *this);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void run() {
    // A timeout and a barrier include the GPU's work.
    const bool waits = request_.device == ROUNDEL_CPU || request_.count == 0 || timeout_ >= 0;
    const roundel_status status = waits ? roundel_run(&request_, timeout_) : enqueue();
    // Check even after a success: the runtime accepts a null buffer for an empty output.
    if (mismatch_ && status != ROUNDEL_INTERRUPTED) {
      throw Failure(ROUNDEL_MISMATCH, describe(*mismatch_), name_);
    }
    throw_if_failed(status);
  }

 private:
  struct RowMismatch {
    std::int64_t compiled;
    std::int64_t received;
  };

  /// This negotiates. A plan would need all members to launch it, but one may run this collective
  /// eagerly, or be waiting in a join.
  roundel_status enqueue() {
    roundel_handle handle = 0;
    const roundel_status status = roundel_submit(&request_, &handle);
    if (status != ROUNDEL_OK) return status;
    return roundel_wait_on_stream(handle, request_.stream, ROUNDEL_NO_TIMEOUT);
  }

  /// XLA fixes output shapes at compile time, so the rows that the other ranks send may not fit.
  void* output_buffer(std::size_t index, const roundel_tensor& output) {
    const roundel_tensor& compiled = request_.outputs[index];
    if (compiled.shape[0] == output.shape[0]) return compiled.data;
    mismatch_ = {.compiled = compiled.shape[0], .received = output.shape[0]};
    return nullptr;
  }

  [[nodiscard]] std::string describe(RowMismatch mismatch) const {
    std::string message = request_.collective == ROUNDEL_ALLGATHER ? "allgather" : "alltoall";
    if (!name_.empty()) message += " \"" + name_ + '"';
    return message + ": rank " + std::to_string(roundel_rank()) + " has compiled it for " +
           std::to_string(mismatch.compiled) + " rows, but " + std::to_string(mismatch.received) +
           " came. Under jit, all ranks must give the same number of rows";
  }

  std::string name_;
  double timeout_;
  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  std::optional<RowMismatch> mismatch_;
};

}  // namespace

void reject(const std::string& problem) {
  throw Failure(ROUNDEL_INVALID_ARGUMENT, "a compiled collective has " + problem);
}

void CustomCall::write(const roundel_tensor& result, std::span<const std::byte> bytes) const {
  if (bytes.size() != dense_bytes(result.dtype, shape_of(result))) {
    reject("a result of the wrong size");
  }
  place.copy(result.data, bytes.data(), bytes.size());
}

void run_collective(const CustomCall& call) {
  Call(call).run();
}

void reduce_gradients(const CustomCall& call) {
  const Attributes& attributes = *call.attributes;
  const std::span<const roundel_tensor> inputs = call.operands;
  const std::span<const roundel_tensor> outputs = call.results;
  if (inputs.size() <= outputs.size() || inputs.front().dtype != ROUNDEL_FLOAT32) {
    reject("no learning rates");
  }
  GraphGradients gradients{.layout = attributes.text("gradients"),
                           .inputs = inputs.subspan(1, outputs.size()),
                           .outputs = outputs,
                           .place = call.place};
  gradients.reduction.op = attributes.integer("op");
  gradients.reduction.prescale = attributes.real("prescale");
  gradients.reduction.postscale = attributes.real("postscale");
  GraphStep step{.guard = attributes.integer("guard"),
                 .is_loss_scaled = attributes.integer("is_loss_scaled") != 0,
                 .layout = attributes.text("parameters"),
                 .parameters = inputs.subspan(1 + outputs.size()),
                 .place = call.place};
  std::vector<double> rates;
  if (call.place.is_gpu()) {
    step.learning_rates_on_gpu = &inputs.front();
  } else {
    std::ranges::copy(call.read<float>(inputs.front()), std::back_inserter(rates));
    step.learning_rates = rates;
  }

  // Negative, because TensorFlow's eager rounds use the same reducers and count upwards.
  static std::atomic<GraphReducer::RoundId> rounds = 0;
  const GraphReducer::RoundId round = --rounds;
  GraphReducer& reducer =
      GraphReducer::named(attributes.integer("process_set"), attributes.text("name"));
  reducer.ready(round, gradients);
  reducer.finish(round, step);
}

}  // namespace roundel::xla
