#pragma once

#include "launcher/cli/options.h"

namespace roundel::launcher {

/// Replaces this process with Python's `roundel._doctor`, which examines `options.hosts` through
/// jobs that it starts with `options.doctor_flags`. Throws if no Python has Roundel.
[[noreturn]] void become_doctor(const Options& options);

}  // namespace roundel::launcher
