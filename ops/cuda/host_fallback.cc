#include "ops/cuda/host_fallback.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/cuda/packer.h"

namespace roundel::nccl {
namespace {

/// Tensors on the GPU, and room for them on the host.
class Mirror {
 public:
  void add(const TensorView& view, const TensorType& type) {
    on_gpu_.append(view, {0, type.bytes()});
    places_.emplace_back(on_gpu_.size() - type.bytes(), type);
  }

  /// Call it after the last `add`.
  Views views_on_host() {
    on_host_.resize(on_gpu_.size());
    Views views;
    for (const auto& [offset, type] : places_) views.emplace_back(on_host_.data() + offset, type);
    return views;
  }

  /// To the host if it packs, and otherwise back.
  void copy(const Mission& mission, Gpu& gpu, Packer::Direction direction) {
    const std::span hatch = gpu.hatch();
    const bool to_host = direction == Packer::Direction::pack;
    for (std::size_t offset = 0; offset < on_gpu_.size(); offset += hatch.size()) {
      const Range chunk = on_gpu_.part(offset, hatch.size());
      if (!to_host) std::copy_n(&on_host_[offset], chunk.size, hatch.data());
      Packer(gpu, direction, hatch.data()).add(on_gpu_, chunk).launch();
      mission.await([&] { return gpu.is_idle(); });
      if (to_host) std::copy_n(hatch.data(), chunk.size, &on_host_[offset]);
    }
  }

 private:
  Sequence on_gpu_{kVectorBytes};
  std::vector<std::pair<std::size_t, TensorType>> places_;
  std::vector<std::byte> on_host_;
};

}  // namespace

void reduce_on_host(const Mission& mission, Gpu& gpu, DType dtype) {
  const Descriptor& first = *mission.works.front()->descriptor;
  const League& league = mission.league;
  Descriptor descriptor{.kind = first.kind, .reduction = first.reduction};
  Mirror inputs;
  Mirror outputs;
  for (const Work* work : mission.works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      TensorType type = work->descriptor->tensors[tensor];
      if (type.dtype != dtype) continue;
      descriptor.tensors.push_back(type);
      inputs.add(work->inputs[tensor], type);
      if (first.kind == Kind::reducescatter) {
        type.shape[0] = scattered_rows(type.shape[0], league.own_index(), league.set().size());
      }
      outputs.add(work->outputs[tensor], type);
    }
  }
  Work work{std::make_shared<const Descriptor>(std::move(descriptor)), inputs.views_on_host(),
            outputs.views_on_host()};
  inputs.copy(mission, gpu, Packer::Direction::pack);
  mission.run_on_host(work);
  outputs.copy(mission, gpu, Packer::Direction::unpack);
}

}  // namespace roundel::nccl
