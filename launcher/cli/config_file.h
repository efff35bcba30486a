#pragma once

#include <optional>
#include <string>

#include "launcher/cli/tunables.h"

namespace roundel::launcher {

/// The contents of horovodrun's YAML config file.
struct Config {
  /// Set by the key `controller`.
  std::optional<bool> use_mpi;
  Tuning tuning;
};

/// Throws, naming file and line, at bad syntax, a bad value, or a key that is unknown or repeated.
Config read_config(const std::string& path);

}  // namespace roundel::launcher
