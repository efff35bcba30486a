#pragma once

#include "bindings/tensorflow/call.h"

namespace roundel::tf {

/// Each function builds the CPU kernel for the op named `op`.
KernelBuilder* collective_kernel(const char* op, roundel_collective collective);
KernelBuilder* join_kernel(const char* op);
/// Outputs the rank, local rank, local size, process set size, and whether this rank is a member.
KernelBuilder* rank_info_kernel(const char* op);

}  // namespace roundel::tf
