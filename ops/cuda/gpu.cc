#include "ops/cuda/gpu.h"

#include <algorithm>

#include "base/environment.h"
#include "ops/plugins.h"

namespace roundel::cuda {
namespace {

constexpr const char* kPluginFile = "libroundel_nccl.so";
constexpr std::size_t kMaxHostStagingBytes = std::size_t{4} << 20;

/// The version in PyTorch 2.8. Older versions keep an unfinished call in thread-local storage,
/// which a second thread or communicator corrupts, and their nonblocking communicators are known to
/// hang (https://github.com/pytorch/pytorch/pull/154055).
constexpr int kNonblockingNcclVersion = 22'700;
/// The first version that has NCCL_LAUNCH_ORDER_IMPLICIT.
constexpr int kImplicitOrderNcclVersion = 22'600;

Plugin* make_plugin() {
  if (!has_plugin(kPluginFile)) {
    throw Error(ErrorCode::system,
                "this Roundel was built without NCCL, so it takes no CUDA tensors. Install the "
                "CUDA toolkit and NCCL's header, then install Roundel again");
  }
  return load_plugin<Plugin>(kPluginFile, kOpenPlugin, "the NCCL plugin");
}

}  // namespace

bool check(Status status) {
  switch (status.code) {
    case Status::Code::done: return true;
    case Status::Code::pending: return false;
    case Status::Code::remote_error: throw Error(ErrorCode::peer, status.cause);
    case Status::Code::failed: break;
  }
  throw Error(ErrorCode::system, status.cause);
}

std::string version_text(int version) {
  return concat(version / 10'000, ".", version / 100 % 100, ".", version % 100);
}

Gpu::Gpu(int ordinal, std::size_t staging_bytes)
    : plugin_(make_plugin()), ordinal_(ordinal), staging_bytes_(staging_bytes) {
  check(plugin_->start(ordinal, properties_));
  const Environment environment = Environment::current();
  host_id_ = environment.text("NCCL_HOSTID");
  needs_blocking_calls_ = properties_.nccl_version < kNonblockingNcclVersion ||
                          environment.text("NCCL_COMM_BLOCKING") == "1";
  orders_communicators_ = properties_.nccl_version >= kImplicitOrderNcclVersion &&
                          environment.text("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";

  const std::size_t host_bytes = std::min(staging_bytes, kMaxHostStagingBytes);
  std::byte* host_memory = nullptr;
  check(plugin_->allocate_pinned(host_bytes, host_memory));
  host_staging_ = {host_memory, host_bytes};
  main_ = take_workspace();
}

int Gpu::built_version() {
  const auto* const version =
      static_cast<const int*>(find_plugin_symbol(kPluginFile, kBuiltVersion));
  return version != nullptr ? *version : 0;
}

int Gpu::ordinal_of(Stream stream) {
  static Plugin& driver = *[] {
    std::unique_ptr<Plugin, Release> plugin(make_plugin());
    check(plugin->load_driver());
    return plugin.release();
  }();
  int ordinal = 0;
  check(driver.ordinal_of(stream, ordinal));
  return ordinal;
}

std::shared_ptr<const Workspace> Gpu::take_workspace() {
  Workspace taken;
  if (const std::scoped_lock lock(mutex_); !free_workspaces_.empty()) {
    taken = free_workspaces_.back();
    free_workspaces_.pop_back();
  }
  if (taken.stream == nullptr) {
    std::byte* memory = nullptr;
    check(plugin_->allocate(staging_bytes_, memory));
    check(plugin_->create_stream(taken.stream));
    taken.staging = {memory, staging_bytes_};
  }
  // Reuse is safe: the next owner's work goes on the same stream, behind this owner's.
  return {new Workspace(taken), [this](const Workspace* released) {
            const std::unique_ptr<const Workspace> owned(released);
            const std::scoped_lock lock(mutex_);
            free_workspaces_.push_back(*owned);
          }};
}

Stream Gpu::gradient_stream(SetId set) {
  const std::scoped_lock lock(mutex_);
  Stream& stream = gradient_streams_[set];
  if (stream == nullptr) check(plugin_->create_stream(stream));
  return stream;
}

Event Gpu::record(Stream stream) {
  CUevent_st* handle = nullptr;
  if (const std::scoped_lock lock(mutex_); !free_events_.empty()) {
    handle = free_events_.back();
    free_events_.pop_back();
  }
  if (handle == nullptr) check(plugin_->create_event(handle));
  // Reuse is safe: recording an event again does not affect streams that already wait for it.
  Event event(handle, [this](CUevent_st* released) {
    const std::scoped_lock lock(mutex_);
    free_events_.push_back(released);
  });
  check(plugin_->record(handle, stream));
  return event;
}

}  // namespace roundel::cuda
