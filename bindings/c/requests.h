#pragma once

#include <roundel.h>

#include "runtime/engine.h"

// Converts a `roundel_request` to the runtime's types, and refuses an invalid one.
namespace roundel {

/// With `is_plan`, reads only the types of the inputs, and no outputs.
Task to_task(const roundel_request* given, Engine& engine, bool is_plan = false);
/// Returns the tensors of one launch. Throws unless they have the plan's types.
Work to_work(const Plan& plan, const roundel_tensor* inputs, const roundel_tensor* outputs,
             Rank rank);

}  // namespace roundel
