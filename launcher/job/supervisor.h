#pragma once

#include "launcher/job/probe_hosts.h"
#include "launcher/job/worker_group.h"

namespace roundel::launcher {

/// Has the plan's ranks started, and ends them all when one fails. Returns the exit status once
/// they have ended, and the first cause has been printed.
int supervise(const Command& command, const Plan& plan);

}  // namespace roundel::launcher
