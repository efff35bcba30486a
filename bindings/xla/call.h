#pragma once

#include <optional>
#include <string>

#include "bindings/common/request.h"
#include "third_party/xla_api.h"

namespace roundel::xla {

/// The `roundel_request` for one run of a collective in a compiled program. It points into the call
/// frame, so only the thread on which XLA called the handler may use it. Throws `Failure`.
class Call {
 public:
  explicit Call(const Frame& frame);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Blocks until the results are written.
  void run();

 private:
  struct RowMismatch {
    std::int64_t compiled;
    std::int64_t received;
  };

  void* output_buffer(std::size_t index, const roundel_tensor& output);
  [[nodiscard]] std::string describe(RowMismatch mismatch) const;

  std::string name_;
  double timeout_;
  TensorList inputs_;
  TensorList outputs_;
  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  std::optional<RowMismatch> mismatch_;
};

}  // namespace roundel::xla
