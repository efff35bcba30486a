#pragma once

#include "launcher/job/probe_hosts.h"

namespace roundel::launcher {

/// Runs a job that is not elastic: starts the plan's ranks, and stops all when one fails. Returns
/// the exit status after they have ended and the root cause has been printed.
int supervise(const JobContext& context, const Plan& plan);

}  // namespace roundel::launcher
