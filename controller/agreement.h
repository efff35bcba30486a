#pragma once

#include <optional>

#include "controller/request_table.h"
#include "process_sets/topology.h"

namespace roundel {

/// Compares the requests of a complete entry. Returns an error that names the first property on
/// which they differ, and what each rank gave.
std::optional<Error> find_mismatch(const Entry& entry, const Topology& topology);

}  // namespace roundel
