#pragma once

#include <string>
#include <vector>

#include "third_party/tf_api.h"

namespace roundel::tf {

/// Every collective op takes a key, a timeout, and the details that it has, then its tensors.
inline constexpr int kKeyInput = 0;
inline constexpr int kTimeoutInput = 1;
inline constexpr int kDetailsInput = 2;

constexpr int first_tensor_input(roundel_collective collective) {
  const bool has_details = collective == ROUNDEL_ALLREDUCE || collective == ROUNDEL_ALLTOALL ||
                           collective == ROUNDEL_REDUCESCATTER;
  return has_details ? kDetailsInput + 1 : kDetailsInput;
}

/// What is the same each time that a node runs.
struct Node {
  roundel_collective collective = ROUNDEL_BARRIER;
  std::int32_t process_set = ROUNDEL_GLOBAL_PROCESS_SET;
  roundel_op op = ROUNDEL_AVERAGE;
  std::int32_t root = 0;
  /// Whether the kernel keeps its thread until it is done.
  bool blocking = false;
  /// The operation's name if the key is empty.
  std::string default_name;
};

/// An input that is one float64.
double read_number(Context* context, int index);
/// Allocates an output that is one int32, and sets it.
void write_number(Context* context, int index, std::int32_t value);

/// One run of a collective's node, as a request of the C API. It points into the node's inputs and
/// outputs, which TensorFlow keeps until the kernel is done.
class Call {
 public:
  /// Allocates the outputs whose shapes are known.
  Call(const Node& node, Context* context);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Its `context` is this call.
  [[nodiscard]] const roundel_request& request() const { return request_; }
  [[nodiscard]] double timeout() const { return timeout_; }

 private:
  void read_tensors(int first);
  void read_factors();
  void read_splits();
  void reuse_inputs(int first);
  void allocate_shares();
  roundel_tensor& add_output(const roundel_tensor& input, void* data);

  Context* context_;
  std::string name_;
  double timeout_;
  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  std::vector<std::vector<std::int64_t>> shapes_;
  std::vector<roundel_tensor> inputs_;
  std::vector<roundel_tensor> outputs_;
};

/// In order.
std::vector<std::int32_t> ranks_of(std::int32_t process_set);

}  // namespace roundel::tf
