#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/plugin.h"

namespace roundel::cuda {

/// A point in a stream. It must not outlive its `Gpu`.
using Event = std::shared_ptr<CUevent_st>;

/// This rank's GPU, with the stream and the buffers that Roundel has there. Nothing is allocated on
/// the device after the constructor but events, which are used again. Thread-safe.
class Gpu : NonMovable {
 public:
  /// Opens the plugin that lies beside the runtime. Throws, saying what to install, if that, the
  /// driver or NCCL is missing.
  Gpu(int ordinal, std::size_t staging_bytes);

  /// The version of NCCL that the plugin was built with; 0 if this installation has none.
  static int built_version();

  [[nodiscard]] Plugin& plugin() const { return *plugin_; }
  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] const Plugin::Resources& resources() const { return resources_; }
  /// NCCL_HOSTID, which is mostly empty.
  [[nodiscard]] const std::string& host_id() const { return host_id_; }
  [[nodiscard]] Stream stream() const { return resources_.stream; }
  /// Where tensors are packed. Only `stream` touches it, which keeps its uses apart.
  [[nodiscard]] std::span<std::byte> staging() const {
    return {resources_.device_buffer, staging_bytes_};
  }
  /// Host memory that kernels can pack into.
  [[nodiscard]] std::span<std::byte> host_staging() const {
    return {resources_.host_buffer, host_staging_bytes_};
  }

  /// Marks all that has been queued on `stream` so far.
  Event record(Stream stream);
  /// Holds back what is queued on `stream` from now on, until the event.
  void order(Stream stream, const Event& after) const;
  [[nodiscard]] bool has_reached(const Event& event) const;
  [[nodiscard]] bool is_idle() const;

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
  std::vector<CUevent_st*> spare_events_;
};

/// Returns whether it is done, as opposed to pending, and throws if it has failed. The error's code
/// is `peer` if another rank may be the cause.
bool check(Status status);

/// "2.28.9"
std::string version_text(int version);

}  // namespace roundel::cuda
