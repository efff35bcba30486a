#pragma once

#include <atomic>
#include <cstdint>
#include <string>

// One library that replaces both libcuda and libnccl under their file names, so that the real
// plugin runs without a GPU. Device memory is host memory, streams are threads, the kernel is
// kernel.h, and NCCL moves data between processes through shared memory.
//
// The library aborts the process if the caller breaks a rule of CUDA or NCCL. The checks use the
// ordering that the caller requested, not the order of execution, so they do not depend on timing.
namespace mock {

enum class Fault : std::uint8_t {
  none,
  init_hangs,
  init_fails,
  launch_fails,
  /// On a blocking communicator, the launch waits until the communicator is aborted.
  launch_blocks,
  kernel_hangs,
  /// The kernel hangs, and the communicator reports a network error.
  network_fails,
  /// The kernel hangs, and so does the abort that ends it, until the fault is cleared.
  abort_hangs,
};

/// The settings and counters that a test uses to control and observe the library in its process.
struct Controls {
  std::atomic<Fault> fault = Fault::none;
  std::atomic<int> nccl_version = 0;
  /// Whether all ordinals are the same GPU.
  std::atomic<bool> has_one_gpu = false;
  /// If set, violations are passed to this function instead of aborting the process.
  std::atomic<void (*)(const std::string&)> on_violation = nullptr;

  std::atomic<int> allocations = 0;
  std::atomic<int> events = 0;
  /// Launches of the kernel that packs and unpacks.
  std::atomic<int> kernels = 0;
  std::atomic<int> plan_launches = 0;
  std::atomic<int> nccl_launches = 0;
  std::atomic<int> communicators_created = 0;
  std::atomic<int> communicators_open = 0;
};

/// The symbol of the library's `Controls`. The real libraries do not have it.
inline constexpr const char* kControls = "mock_controls";

}  // namespace mock
