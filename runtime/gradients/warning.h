#pragma once

#include <optional>
#include <string>

#include "base/error.h"
#include "base/settings.h"

namespace roundel::gradients {

/// Throws what a check has found if the mode is `raise`. Otherwise returns its message, if any.
inline std::string warning_for(const std::optional<Error>& error, GuardMode mode) {
  if (error && mode == GuardMode::raise) throw Error(*error);
  return error ? error->what() : "";
}

}  // namespace roundel::gradients
