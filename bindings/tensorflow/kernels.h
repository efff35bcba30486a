#pragma once

#include "bindings/tensorflow/call.h"

namespace roundel::tf {

/// Each makes a kernel for the CPU, for the op with that name.
KernelBuilder* collective_kernel(const char* op, roundel_collective collective);
KernelBuilder* join_kernel(const char* op);
/// Its outputs are rank, local rank, local size, the set's size, and whether this rank is in it.
KernelBuilder* place_kernel(const char* op);

}  // namespace roundel::tf
