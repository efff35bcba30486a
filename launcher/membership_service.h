#pragma once

#include <string_view>

#include "launcher/cli/options.h"

namespace roundel::launcher {

/// The first argument of a process that runs `serve_membership`. An elastic job's flags follow it.
inline constexpr std::string_view kMembershipFlag = "--as-membership";

/// Decides the epochs of an elastic job whose workers another program starts and supervises, as
/// roundel/ray/_elastic.py does. Reads a line of JSON for each event from standard input, and
/// answers each with a line of actions. Returns when the input ends.
void serve_membership(const ElasticOptions& limits, Timeout start_timeout);

}  // namespace roundel::launcher
