#pragma once

#include <optional>

#include "controller/request_table.h"
#include "process_sets/topology.h"

namespace roundel {

/// Compares the requests of a full entry. The error says who gave what for the first thing that
/// differs.
std::optional<Error> find_mismatch(const Entry& entry, const Topology& topology);

}  // namespace roundel
