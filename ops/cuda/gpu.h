#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/plugin.h"

namespace roundel::cuda {

/// A CUDA event from a `Gpu`'s pool. It must not outlive that `Gpu`.
using Event = std::shared_ptr<CUevent_st>;

/// Returns true for done and false for pending, and throws for a failure. The error's code is
/// `peer` if another rank may be the cause.
bool check(Status status);

/// This rank's GPU, with Roundel's stream and staging buffers. After the constructor it allocates
/// only events, which it pools. Thread-safe.
class Gpu : NonMovable {
 public:
  /// Loads the plugin. If the plugin, the driver or NCCL is missing, the error says what to
  /// install.
  Gpu(int ordinal, std::size_t staging_bytes);

  /// The NCCL version that the plugin was built with, or 0 if this installation has no plugin.
  static int built_version();

  [[nodiscard]] Plugin& plugin() const { return *plugin_; }
  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] const Plugin::Resources& resources() const { return resources_; }
  /// The value of NCCL_HOSTID, which is usually empty.
  [[nodiscard]] const std::string& host_id() const { return host_id_; }
  [[nodiscard]] Stream stream() const { return resources_.stream; }
  /// The device buffer that tensors are packed into. Only `stream` uses it, so uses never overlap.
  [[nodiscard]] std::span<std::byte> staging() const {
    return {resources_.device_buffer, staging_bytes_};
  }
  /// Pinned host memory, which kernels can also pack into.
  [[nodiscard]] std::span<std::byte> host_staging() const {
    return {resources_.host_buffer, host_staging_bytes_};
  }

  /// Returns an event that completes after everything enqueued on `stream` so far.
  Event record(Stream stream);
  /// Makes later work on `stream` wait for the event. The host does not wait.
  void wait_event(Stream stream, const Event& event) const {
    check(plugin_->wait(stream, event.get()));
  }
  [[nodiscard]] bool is_complete(const Event& event) const {
    return check(plugin_->query(event.get()));
  }
  [[nodiscard]] bool is_idle() const { return check(plugin_->query(stream())); }

 private:
  struct Release {
    void operator()(Plugin* plugin) const { plugin->release(); }
  };

  std::unique_ptr<Plugin, Release> plugin_;
  int ordinal_;
  std::string host_id_;
  std::size_t staging_bytes_;
  std::size_t host_staging_bytes_;
  Plugin::Resources resources_;

  std::mutex mutex_;
  std::vector<CUevent_st*> free_events_;
};

/// Formats an NCCL version code, such as 22809, as "2.28.9".
std::string version_text(int version);

}  // namespace roundel::cuda
