#pragma once

#include "launcher/job/worker_group.h"

namespace roundel::launcher {

/// Runs an elastic job: keeps workers on the hosts that are listed, and does what the `Membership`
/// decides. Returns the exit status once they have all ended.
int drive(const Command& command, const Elasticity& limits, const JobSpec& spec);

}  // namespace roundel::launcher
