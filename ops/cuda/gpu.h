#pragma once

#include <cstddef>
#include <map>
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

/// A stream, and a device buffer that tensors are packed into. Uses of the buffer never overlap,
/// because they are all on that stream.
struct Workspace {
  Stream stream = nullptr;
  std::span<std::byte> staging;
};

/// This rank's GPU. It pools its events and workspaces, and frees nothing before its own end,
/// because freeing waits for the device. Thread-safe.
class Gpu : NonMovable {
 public:
  /// Loads the plugin. If the plugin, the driver or NCCL is missing, the error says what to
  /// install.
  Gpu(int ordinal, std::size_t staging_bytes);

  /// The NCCL version that the plugin was built with, or 0 if this installation has no plugin.
  static int built_version();
  /// The ordinal of a stream's GPU. It opens no GPU.
  static int ordinal_of(Stream stream);

  [[nodiscard]] Plugin& plugin() const { return *plugin_; }
  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] const Plugin::Properties& properties() const { return properties_; }
  /// The value of NCCL_HOSTID, which is usually empty.
  [[nodiscard]] const std::string& host_id() const { return host_id_; }
  /// Whether NCCL's calls must wait for the other ranks, rather than return and be polled.
  [[nodiscard]] bool needs_blocking_calls() const { return needs_blocking_calls_; }
  /// Whether NCCL itself keeps communicators on different streams from deadlocking.
  [[nodiscard]] bool orders_communicators() const { return orders_communicators_; }

  /// The workspace of the operations that have none of their own.
  [[nodiscard]] const std::shared_ptr<const Workspace>& main_workspace() const { return main_; }
  /// Returns a workspace that is not in use. It must not outlive this object.
  std::shared_ptr<const Workspace> take_workspace();
  /// A stream for one process set's gradients, which is created at the first call.
  Stream gradient_stream(SetId set);
  /// Pinned host memory, which kernels can also pack into.
  [[nodiscard]] std::span<std::byte> host_staging() const { return host_staging_; }

  /// Returns an event that completes after everything enqueued on `stream` so far.
  Event record(Stream stream);
  /// Makes later work on `stream` wait for the event. The host does not wait.
  void wait_event(Stream stream, const Event& event) const {
    check(plugin_->wait(stream, event.get()));
  }
  [[nodiscard]] bool is_complete(const Event& event) const {
    return check(plugin_->query(event.get()));
  }
  [[nodiscard]] bool is_idle(Stream stream) const { return check(plugin_->query(stream)); }

 private:
  struct Release {
    void operator()(Plugin* plugin) const { plugin->release(); }
  };

  std::unique_ptr<Plugin, Release> plugin_;
  int ordinal_;
  std::size_t staging_bytes_;
  Plugin::Properties properties_;
  std::string host_id_;
  bool needs_blocking_calls_ = false;
  bool orders_communicators_ = false;
  std::span<std::byte> host_staging_;

  std::mutex mutex_;
  std::vector<CUevent_st*> free_events_;
  std::vector<Workspace> free_workspaces_;
  std::map<SetId, Stream> gradient_streams_;
  std::shared_ptr<const Workspace> main_;
};

/// Formats an NCCL version code, such as 22809, as "2.28.9".
std::string version_text(int version);

}  // namespace roundel::cuda
