#pragma once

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
