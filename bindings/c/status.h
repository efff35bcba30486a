#pragma once

#include <roundel.h>

#include "base/error.h"

namespace roundel {

/// The result points into `error`.
roundel_error to_c(const Error& error);

/// Makes the exception being handled this thread's last error, and returns its status.
roundel_status record_current_error() noexcept;

/// Runs the body of a C function, and turns any exception into a status.
template <typename Body>
roundel_status guarded(Body body) noexcept {
  try {
    body();
    return ROUNDEL_OK;
  } catch (...) {
    return record_current_error();
  }
}

/// Returns `*pointer`. Throws, naming the argument, if the pointer is null.
template <typename T>
T& required(T* pointer, std::string_view argument) {
  if (pointer == nullptr) throw invalid_argument(argument, " is null");
  return *pointer;
}

}  // namespace roundel
