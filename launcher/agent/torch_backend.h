#pragma once

#include <string_view>

#include "base/environment.h"

// The launcher's part of --torch-backend. The replacement itself is made in each rank, by
// bindings/python/startup, which runs only in a Python that has Roundel installed.
namespace roundel::launcher {

inline constexpr std::string_view kTorchBackendVariable = "ROUNDEL_TORCH_BACKEND";

/// For a rank that exits successfully, although the flag cannot have had an effect on it.
inline constexpr std::string_view kTorchBackendUnused =
    "roundelrun: --torch-backend had no effect: this rank created no group with Roundel\n";

/// Makes Gloo and NCCL fail in any process that has not made the replacement, so that a job cannot
/// use them unnoticed.
void guard_torch_backends(Environment::Values& environment);

}  // namespace roundel::launcher
