#pragma once

#include <string>
#include <string_view>

#include "base/text.h"

namespace roundel::net {

/// The variable that gives a process its worker id, with which it introduces itself to its agent.
inline constexpr std::string_view kWorkerVariable = "ROUNDEL_WORKER";

/// Returns the address to which ranks connect, so that their agent can ask for their states.
inline std::string inspection_address(std::string_view agent_address) {
  return concat(agent_address, "-inspect");
}

}  // namespace roundel::net
