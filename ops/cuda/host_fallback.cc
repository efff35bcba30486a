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
  void add(const TensorView& view, const TensorType& type) {
    on_gpu_.append(view, {0, type.bytes()});
    offsets_and_types_.emplace_back(on_gpu_.size() - type.bytes(), type);
  }

  /// Allocates the host copy, so it must follow the last `add`.
  Views views_on_host() {
    on_host_.resize(on_gpu_.size());
    Views views;
    for (const auto& [offset, type] : offsets_and_types_)
      views.emplace_back(on_host_.data() + offset, type);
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
  std::vector<std::pair<std::size_t, TensorType>> offsets_and_types_;
  std::vector<std::byte> on_host_;
};

}  // namespace

void reduce_on_host(const LaunchContext& launch, Gpu& gpu, Stream stream, DType dtype) {
  const Descriptor& first = *launch.works.front()->descriptor;
  const CollectiveContext& collective = launch.collective;
  Descriptor descriptor{.kind = first.kind, .reduction = first.reduction};
  HostMirror inputs;
  HostMirror outputs;
  for (const Work* work : launch.works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      TensorType type = work->descriptor->tensors[tensor];
      if (type.dtype != dtype) continue;
      descriptor.tensors.push_back(type);
      inputs.add(work->inputs[tensor], type);
      if (first.kind == Kind::reducescatter) {
        type.shape[0] =
            reducescatter_rows(type.shape[0], collective.index_in_set(), collective.set().size());
      }
      outputs.add(work->outputs[tensor], type);
    }
  }
  Work work{std::make_shared<const Descriptor>(std::move(descriptor)), inputs.views_on_host(),
            outputs.views_on_host()};
  inputs.copy(launch, gpu, stream, Packer::Direction::pack);
  launch.run_on_host(work);
  outputs.copy(launch, gpu, stream, Packer::Direction::unpack);
}

}  // namespace roundel::cuda
