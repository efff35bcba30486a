#include "launcher/agent/torch_backend.h"

#include <string>

#include "base/text.h"

namespace roundel::launcher {

void guard_torch_backends(Environment::Values& environment) {
  // Both libraries fail if the network that they are told to use does not exist, and Gloo's error
  // quotes its name. The replacement removes this entry, and keeps what follows the comma.
  constexpr std::string_view kGuard =
      "roundelrun --torch-backend needs a Python that has Roundel installed and runs without -S,";
  for (const char* name : {"GLOO_SOCKET_IFNAME", "NCCL_NET"}) {
    std::string& value = environment[name];
    // An enclosing job may have added it.
    if (!value.starts_with(kGuard)) value = concat(kGuard, value);
  }
}

}  // namespace roundel::launcher
