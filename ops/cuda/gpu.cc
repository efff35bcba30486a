#include "ops/cuda/gpu.h"

#include <algorithm>

#include "base/environment.h"
#include "ops/plugins.h"

namespace roundel::cuda {
namespace {

constexpr const char* kPluginFile = "libroundel_nccl.so";
constexpr std::size_t kMaxHostStagingBytes = std::size_t{4} << 20;

Plugin* make_plugin() {
  if (!has_plugin(kPluginFile)) {
    throw Error(ErrorCode::system,
                "this Roundel was built without NCCL, so it takes no CUDA tensors. Install the "
                "CUDA toolkit and NCCL's header, then install Roundel again");
  }
  const auto blocking = Environment::current().find("NCCL_COMM_BLOCKING");
  if (blocking && blocking->value == "1") {
    throw invalid_argument(
        "NCCL_COMM_BLOCKING is 1, with which a lost rank would hang the others; unset it");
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
    : plugin_(make_plugin()),
      ordinal_(ordinal),
      host_id_(Environment::current().text("NCCL_HOSTID")),
      staging_bytes_(staging_bytes),
      host_staging_bytes_(std::min(staging_bytes, kMaxHostStagingBytes)) {
  check(plugin_->start(ordinal, staging_bytes_, host_staging_bytes_, resources_));
}

int Gpu::built_version() {
  const auto* const version =
      static_cast<const int*>(find_plugin_symbol(kPluginFile, kBuiltVersion));
  return version != nullptr ? *version : 0;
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
