#pragma once

#include "base/file.h"

namespace roundel::launcher {

/// Does the launcher's work on one host: starts its ranks, and reports what they write and how they
/// end. It decides nothing, except that all that it has started dies when its orders end, which is
/// how a job ends even if the launcher is killed outright.
///
/// On the launcher's own host, rank 0 gets standard input. Elsewhere, orders that fall silent
/// count as ended.
int run_agent(File orders, File events, bool is_local);

}  // namespace roundel::launcher
