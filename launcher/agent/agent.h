#pragma once

#include "base/file.h"

namespace roundel::launcher {

/// Runs one host's agent, which starts the host's ranks and reports their output and exit status.
/// Its only decision is to kill all its processes when `requests` closes, which ends the job even
/// if the launcher gets SIGKILL.
///
/// A local agent gives its standard input to rank 0. A remote agent also quits if the launcher's
/// heartbeats stop.
int run_agent(File requests, File events, bool is_local);

}  // namespace roundel::launcher
