#pragma once

#include <roundel.h>

#include <optional>
#include <string>
#include <vector>

#include "third_party/xla_api.h"

namespace roundel::xla {

/// One run of a collective in a compiled program, as a request of the C API. It points into the
/// frame, and belongs to the thread that XLA has called. Its functions throw `Failure`.
class Call {
 public:
  explicit Call(const Frame& frame);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Returns once the results are written.
  void run();

 private:
  struct Rows {
    std::int64_t compiled;
    std::int64_t given;
  };

  void* memory_for(std::size_t index, const roundel_tensor& output);
  [[nodiscard]] std::string describe(Rows misfit) const;

  std::string name_;
  double timeout_;
  std::vector<roundel_tensor> inputs_;
  std::vector<roundel_tensor> outputs_;
  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  std::optional<Rows> misfit_;
};

}  // namespace roundel::xla
