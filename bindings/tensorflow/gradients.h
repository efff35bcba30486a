#pragma once

#include "bindings/tensorflow/call.h"

// The bodies of the kernels that run one round of the gradient reducer. RoundelReady outputs the
// tensors that the results will be written to. Only RoundelFinish may take those, and it outputs
// them again once they are written.
namespace roundel::tf {

/// The first input that is a gradient.
inline constexpr int kFirstReadyGradient = 5;
inline constexpr int kFirstFinishedGradient = 7;

void hand_over_gradients(const Node& node, Context* context);
/// Outputs pairs of a position, and 1 if that gradient is sparse.
void agree_on_gradients(const Node& node, Context* context);
void finish_gradients(const Node& node, Context* context);

}  // namespace roundel::tf
