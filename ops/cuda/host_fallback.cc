#include "ops/cuda/host_fallback.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/cuda/packer.h"

namespace roundel::cuda {
namespace {

/// A list of GPU tensors and a dense copy of them in host memory.
class HostMirror {
 public:
  void add(const TensorView& view) {
    on_gpu_.append(view, {0, view.size()});
    ranges_.push_back({on_gpu_.size() - view.size(), view.size()});
  }

  /// Allocates the host copy, so it must follow the last `add`.
  Views views_on_host() {
    on_host_.resize(on_gpu_.size());
    Views views;
    for (const auto& [offset, size] : ranges_) {
      views.emplace_back(on_host_.data() + offset,
                         TensorType{DType::uint8, {static_cast<std::int64_t>(size)}});
    }
    return views;
  }

  /// Copies to the host for `pack`, and back to the GPU for `unpack`.
  void copy(const LaunchContext& launch, Gpu& gpu, Stream stream, Packer::Direction direction) {
    const std::span host_staging = gpu.host_staging();
    const bool to_host = direction == Packer::Direction::pack;
    for (std::size_t offset = 0; offset < on_gpu_.size(); offset += host_staging.size()) {
      const Range chunk = on_gpu_.part(offset, host_staging.size());
      if (!to_host) std::copy_n(&on_host_[offset], chunk.size, host_staging.data());
      Packer(gpu, stream, direction, host_staging.data()).add(on_gpu_, chunk).launch();
      launch.await([&] { return gpu.is_idle(stream); });
      if (to_host) std::copy_n(host_staging.data(), chunk.size, &on_host_[offset]);
    }
  }

 private:
  BufferList on_gpu_{kVectorBytes};
  std::vector<Range> ranges_;
  std::vector<std::byte> on_host_;
};

}  // namespace

void reduce_on_host(const LaunchContext& launch, Gpu& gpu, Stream stream, DType dtype) {
  for (const Work* work : launch.works) {
    Descriptor descriptor = *work->descriptor;
    HostMirror inputs;
    HostMirror outputs;
    for (std::size_t tensor = 0; tensor < descriptor.tensors.size(); ++tensor) {
      if (descriptor.tensors[tensor].dtype != dtype) continue;
      if (work->input_parts.empty()) inputs.add(work->inputs[tensor]);
      for (const TensorView& part : work->input_parts) inputs.add(part);
      outputs.add(work->outputs[tensor]);
    }
    std::erase_if(descriptor.tensors, [=](const TensorType& type) { return type.dtype != dtype; });
    if (descriptor.tensors.empty()) continue;
    Work on_host{std::make_shared<const Descriptor>(std::move(descriptor)), inputs.views_on_host(),
                 outputs.views_on_host()};
    if (!work->input_parts.empty()) {
      on_host.input_parts.assign(on_host.inputs.begin(), on_host.inputs.end());
      on_host.inputs.assign(1, {});
    }
    inputs.copy(launch, gpu, stream, Packer::Direction::pack);
    launch.run_on_host(on_host);
    outputs.copy(launch, gpu, stream, Packer::Direction::unpack);
  }
}

}  // namespace roundel::cuda
