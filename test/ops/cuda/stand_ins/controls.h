#pragma once

#include <atomic>
#include <cstdint>
#include <string>

// A library that takes the place of both libcuda and libnccl, under their names, so that the real
// plugin runs without a GPU. Memory is the host's, streams are threads, the kernel is kernel.h, and
// NCCL moves the bytes between processes through shared memory.
//
// It ends the process if a rule is broken. The checks go by the order that was asked for and not by
// the one that came about, so they do not depend on timing.
namespace stand_in {

enum class Fault : std::uint8_t {
  none,
  init_hangs,
  init_fails,
  launch_fails,
  kernel_hangs,
  /// The kernel hangs, and the communicator reports a network error.
  network_fails,
  /// The kernel hangs, and so does the abort that ends it, until the fault is taken back.
  abort_hangs,
};

/// What a test can set and see, in its own process.
struct Controls {
  std::atomic<Fault> fault = Fault::none;
  std::atomic<int> nccl_version = 0;
  /// Whether all ordinals are the same GPU.
  std::atomic<bool> has_one_gpu = false;
  /// If set, it gets the broken rules, and the process goes on.
  std::atomic<void (*)(const std::string&)> on_violation = nullptr;

  std::atomic<int> allocations = 0;
  std::atomic<int> events = 0;
  std::atomic<int> kernels = 0;
  std::atomic<int> nccl_launches = 0;
  std::atomic<int> communicators_made = 0;
  std::atomic<int> communicators_open = 0;
};

/// The name of a `Controls`, which the real libraries lack.
inline constexpr const char* kControls = "stand_in_controls";

}  // namespace stand_in
