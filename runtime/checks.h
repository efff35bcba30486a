#pragma once

#include "base/descriptor.h"
#include "process_sets/process_set.h"

namespace roundel {

/// Throws, naming the argument, if an operation is invalid whatever the other ranks submit. With
/// `equal_splits`, also fills in the splits of an alltoall.
void check_operation(Descriptor& descriptor, const ProcessSet& set, Rank rank, bool equal_splits);

}  // namespace roundel
