#pragma once

#include <roundel.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace roundel {

/// A `roundel_error` as an exception that owns its data. Each binding catches it at its entry
/// points and translates it for the framework.
struct Failure : std::runtime_error {
  Failure(roundel_status cause, const std::string& message, std::string operation = {})
      : std::runtime_error(message), status(cause), name(std::move(operation)) {}
  explicit Failure(const roundel_error& error) : Failure(error.status, error.message, error.name) {
    ranks.assign(error.ranks, error.ranks + error.rank_count);
  }

  roundel_status status;
  std::string name;
  std::vector<std::int32_t> ranks;
};

/// Throws this thread's last error as a `Failure`, unless `status` is ROUNDEL_OK.
inline void throw_if_failed(roundel_status status) {
  if (status != ROUNDEL_OK) throw Failure(*roundel_last_error());
}

/// Maps a failed status to Abseil's status codes. TensorFlow and XLA each declare an enum of them.
template <typename Code>
Code to_absl_code(roundel_status status) {
  switch (status) {
    case ROUNDEL_INVALID_ARGUMENT: return Code::invalid_argument;
    case ROUNDEL_TIMEOUT: return Code::deadline_exceeded;
    case ROUNDEL_ABORTED: return Code::aborted;
    case ROUNDEL_PEER_LOST: return Code::unavailable;
    case ROUNDEL_INTERRUPTED: return Code::cancelled;
    default: return Code::failed_precondition;
  }
}

}  // namespace roundel
