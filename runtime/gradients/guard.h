#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/gradients/finite_check.h"
#include "runtime/gradients/replica_check.h"

namespace roundel::gradients {

/// A gradient in host memory that was reduced out of place.
struct ReducedGradient {
  std::string_view name;
  TensorType own_type;
  TensorView own;
  TensorType result_type;
  TensorView result;
};

/// What an optimizer is about to take a step with.
struct StepState {
  Replicas replicas;
  /// Empty if a `Reducer` has tested the gradients.
  std::span<const ReducedGradient> gradients;
  bool is_loss_scaled = false;
};

/// Throws the error if the mode is `raise`. Otherwise returns its message, or nothing without one.
std::string warning_for(const std::optional<Error>& error, GuardMode mode);

/// Runs both checks for the steps of one optimizer. Not thread-safe.
class Guard {
 public:
  /// All members must call this. Returns a warning, or an empty string.
  std::string check(Engine& engine, const Agreement& agreement, const StepState& state);

  [[nodiscard]] std::int64_t steps() const { return replica_check_.step(); }

 private:
  std::optional<Error> check_gradients(Engine& engine, const Agreement& agreement,
                                       const StepState& state);

  ReplicaCheck replica_check_;
  FiniteCheck finite_check_;
};

}  // namespace roundel::gradients
