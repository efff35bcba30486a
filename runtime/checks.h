#pragma once

#include "base/descriptor.h"
#include "process_sets/process_set.h"

namespace roundel {

/// Refuses what is wrong with an operation whatever the other ranks give, naming the argument.
/// An alltoall that is to go in `equal_splits` gets its splits here.
void check_operation(Descriptor& descriptor, const ProcessSet& set, Rank rank, bool equal_splits);

/// What this rank gets of a reducescatter's input.
TensorType scattered_type(TensorType input, const ProcessSet& set, Rank rank);

}  // namespace roundel
