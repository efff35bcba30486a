#pragma once

#include "launcher/job/worker_group.h"

namespace roundel::launcher {

/// Runs an elastic job: keeps workers on the listed hosts, and carries out the decisions of
/// `Membership`. Returns the exit status once all workers have ended.
int run_elastic_job(const JobContext& context, const ElasticOptions& limits, const JobSpec& spec);

}  // namespace roundel::launcher
