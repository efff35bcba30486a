#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "base/descriptor.h"
#include "ops/cuda/plan_launcher.h"
#include "process_sets/process_set.h"

namespace roundel {

/// Identifies the time from one init or abort to the next. Plans and buckets last for one epoch.
struct Epoch {
  std::uint32_t generation = 0;
  std::uint64_t aborts = 0;

  bool operator==(const Epoch&) const = default;
};

/// Whether all members give the same arguments to such an operation. For an allgather, that needs
/// outputs with equal parts.
inline bool can_be_plan(Kind kind) {
  return reduces(kind) || kind == Kind::broadcast || kind == Kind::allgather;
}

inline bool has_equal_parts(const Work& allgather) {
  const auto has_own_size = [&](const TensorView& part) {
    return part.size() == allgather.inputs.front().size();
  };
  return !allgather.allocate && std::ranges::all_of(allgather.output_parts, has_own_size);
}

inline Error not_a_plan() {
  return invalid_argument(
      "only allreduce, broadcast, reducescatter, reduce and an allgather into given outputs of "
      "equal parts can be a plan or part of a CUDA graph");
}

/// An operation that its members have agreed on once, to launch it many times. It is immutable, and
/// owns nothing on the GPU, so it may outlive its engine.
struct Plan {
  PlanId id{};
  Epoch epoch;
  SharedSet set;
  /// The descriptor of each launch.
  SharedDescriptor descriptor;
  /// Empty for a plan on the CPU.
  std::weak_ptr<cuda::PlanLauncher> launcher;
};

}  // namespace roundel
