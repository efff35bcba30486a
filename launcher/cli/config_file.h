#pragma once

#include <optional>
#include <string>

#include "launcher/cli/tunables.h"

namespace roundel::launcher {

/// What horovodrun's YAML file can say.
struct Config {
  /// From `controller`.
  std::optional<bool> use_mpi;
  Tuning tuning;
};

/// Throws, naming file and line, at bad syntax, a bad value, or a key that is unknown or repeated.
Config read_config(const std::string& path);

}  // namespace roundel::launcher
