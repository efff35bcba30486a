#pragma once

#include <roundel.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "bindings/common/error.h"

namespace roundel {

/// Where a node's tensors are. On a GPU, its inputs are ready and its outputs are free only for
/// later work on `stream`, and the framework may reuse both for such work once the node returns.
struct DeviceStream {
  /// The GPU that owns a CUDA stream. Throws `Failure`.
  static DeviceStream of_cuda(void* stream) {
    DeviceStream found{.device = ROUNDEL_CUDA, .stream = stream};
    throw_if_failed(roundel_stream_device(stream, &found.index));
    return found;
  }

  [[nodiscard]] bool is_gpu() const { return device == ROUNDEL_CUDA; }

  /// Copies a few bytes from the host to this device, or back. On a GPU it waits for the stream.
  void copy(void* to, const void* from, std::size_t bytes) const {
    if (bytes == 0) return;
    if (is_gpu()) return throw_if_failed(roundel_stream_copy(to, from, bytes, index, stream));
    std::memcpy(to, from, bytes);
  }

  roundel_device device = ROUNDEL_CPU;
  std::int32_t index = 0;
  void* stream = nullptr;
};

}  // namespace roundel
