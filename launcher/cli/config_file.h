#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/tunables.h"

namespace roundel::launcher {

/// The contents of horovodrun's YAML config file.
struct Config {
  /// Set by the key `controller`.
  std::optional<bool> use_mpi;
  Tuning tuning;
  /// One for each unknown key. horovodrun ignores those, so working files have them.
  std::vector<std::string> warnings;
};

/// Throws, naming file and line, at bad syntax, a bad value, or a repeated key.
Config read_config(const std::string& path);

}  // namespace roundel::launcher
