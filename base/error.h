#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "base/text.h"

namespace roundel {

/// The values are those of `roundel_status`, where each is explained.
enum class ErrorCode : std::uint8_t {
  invalid_argument = 1,
  not_initialized = 2,
  mismatch = 3,
  deadlock = 4,
  timeout = 5,
  aborted = 6,
  peer = 7,
  interrupted = 8,
  system = 9,
  not_finite = 10,
  last = not_finite,
};

/// The runtime's only exception. The C API turns it into a status.
class Error : public std::runtime_error {
 public:
  /// A placeholder for a decoder to assign to.
  Error() : Error(ErrorCode::system, "") {}
  Error(ErrorCode code, const std::string& message, std::vector<Rank> ranks = {});

  [[nodiscard]] ErrorCode code() const { return code_; }
  /// The ranks at fault.
  [[nodiscard]] const std::vector<Rank>& ranks() const { return ranks_; }
  /// The name of the operation or store key, if it has one.
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Returns this error with `label` and a colon in front of its message, and with `name` set.
  [[nodiscard]] Error about(std::string_view label, std::string_view name) const;

 private:
  ErrorCode code_;
  std::vector<Rank> ranks_;
  std::string name_;
};

template <typename... Parts>
Error invalid_argument(const Parts&... parts) {
  return {ErrorCode::invalid_argument, concat(parts...)};
}

/// Makes the error "cannot <attempt>: <description of errno>".
Error errno_error(std::string_view attempt);

/// Converts the exception that is being handled, whatever its type, to an `Error`.
Error current_error();

}  // namespace roundel
