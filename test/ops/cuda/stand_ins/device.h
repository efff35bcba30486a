#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "test/ops/cuda/stand_ins/controls.h"

extern "C" stand_in::Controls stand_in_controls;

// What the stand-in for NCCL needs of that for CUDA.
namespace stand_in {

struct Access {
  const void* address;
  std::size_t size;
  bool writes;
};

void require(bool holds, const std::string& rule);
/// The ordinal of the thread's current context, which it must have.
int current_ordinal();

/// Queues a task, after checking that it is ordered against all others that touch its memory.
void enqueue(CUstream stream, std::span<const Access> accesses, std::function<void()> task);
/// While NCCL has yet to queue a launch on a stream, nothing else may be queued there.
void reserve(CUstream stream, bool reserved);

}  // namespace stand_in
