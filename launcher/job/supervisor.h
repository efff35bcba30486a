#pragma once

#include "launcher/crew.h"
#include "launcher/muster.h"

namespace roundel::launcher {

/// Has the plan's ranks started, and ends them all when one fails. Returns the exit status once
/// they have ended, and the first cause has been printed.
int supervise(const Command& command, const Plan& plan);

}  // namespace roundel::launcher
