#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "test/ops/cuda/mocks/controls.h"

extern "C" mock::Controls mock_controls;

// The parts of the CUDA mock that the NCCL mock uses.
namespace mock {

struct Access {
  const void* address;
  std::size_t size;
  bool writes;
};

void require(bool holds, const std::string& rule);
/// The device of the thread's current context. Having no context is a violation.
int current_ordinal();

/// Enqueues a task, after checking that it is ordered with every other task that uses its memory.
void enqueue(CUstream handle, std::span<const Access> accesses, std::function<void()> task);
/// If the stream is being captured, adds a node to its graph and returns true. Each replay calls
/// `node` with its own stream, and the graph keeps `node` until it is destroyed.
bool capture(CUstream handle, std::span<const Access> accesses, std::function<void(CUstream)> node);

/// Reserves a stream for a deferred NCCL launch. Nothing else may be enqueued on it meanwhile.
void reserve(CUstream stream, bool reserved);

}  // namespace mock
