#pragma once

#include <string>
#include <utility>

#include "bindings/common/request.h"
#include "bindings/tensorflow/api.h"

namespace roundel::tf {

/// The inputs of a collective op: the operation's name (the key), the timeout, the scale factors or
/// splits (the details) if the collective has any, and then the tensors.
inline constexpr int kKeyInput = 0;
inline constexpr int kTimeoutInput = 1;
inline constexpr int kDetailsInput = 2;

constexpr int first_tensor_input(roundel_collective collective) {
  const bool has_details = collective == ROUNDEL_ALLREDUCE || collective == ROUNDEL_ALLTOALL ||
                           collective == ROUNDEL_REDUCESCATTER;
  return has_details ? kDetailsInput + 1 : kDetailsInput;
}

/// A graph node's attributes, which are the same in every run.
struct Node {
  roundel_collective collective = ROUNDEL_BARRIER;
  std::int32_t process_set = ROUNDEL_GLOBAL_PROCESS_SET;
  roundel_op op = ROUNDEL_AVERAGE;
  std::int32_t root = 0;
  roundel_dtype compression = ROUNDEL_NO_COMPRESSION;
  /// Whether the kernel blocks its thread until the operation is done.
  bool blocking = false;
  /// The operation's name if the key is empty.
  std::string default_name;
};

Owned<Tensor> input_of(Context* context, int index);
/// Reads the prescale and postscale factors.
std::pair<double, double> read_factors(Context* context);
/// Reads a float64 scalar input.
double read_number(Context* context, int index);
/// Reads a string scalar input.
std::string read_text(Context* context, int index);
/// Describes the inputs from `first` on. The result points into `list`.
std::span<const roundel_tensor> read_inputs(Context* context, int first, TensorList& list);
void* allocate_output(Context* context, int index, std::span<const std::int64_t> shape);
/// Makes output `index` like input `first + index`, and adds it to `outputs`. TensorFlow reuses the
/// input's memory if nothing else refers to it, as with most gradients.
Owned<Tensor> forward_input(Context* context, int first, int index, const roundel_tensor& input,
                            TensorList& outputs);
/// Allocates and sets an int32 scalar output.
void write_number(Context* context, int index, std::int32_t value);

/// The `roundel_request` for one run of a collective node. It points into the node's inputs and
/// outputs, which TensorFlow keeps alive until the kernel is done. Not thread-safe.
class Call {
 public:
  /// Allocates the outputs whose shapes are known.
  Call(const Node& node, Context* context);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// The request's `context` points to this object.
  [[nodiscard]] const roundel_request& request() const { return request_; }
  [[nodiscard]] double timeout() const { return timeout_; }

 private:
  void read_splits();
  void forward_inputs(std::span<const roundel_tensor> inputs, int first);
  void allocate_shards(std::span<const roundel_tensor> inputs);
  void* allocate(std::size_t index, const roundel_tensor& output);

  Context* context_;
  std::string name_;
  double timeout_;
  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  TensorList inputs_;
  TensorList outputs_;
};

}  // namespace roundel::tf
