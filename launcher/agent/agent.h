#pragma once

#include "base/file.h"

namespace roundel::launcher {

/// Runs one host's agent, which starts the host's ranks and reports their output and exit status.
/// When `requests` closes, as it does even if the launcher gets SIGKILL, the agent kills its
/// processes. A remote agent does so too if heartbeats stop. A local one gives rank 0 its stdin.
int run_agent(File requests, File events, bool is_local);

}  // namespace roundel::launcher
