#pragma once

#include <sched.h>

#include <cstddef>
#include <vector>

namespace roundel {

/// The processors that the calling thread may run on.
inline std::vector<int> allowed_processors() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return {};
  std::vector<int> processors;
  for (std::size_t processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &allowed)) processors.push_back(static_cast<int>(processor));
  }
  return processors;
}

}  // namespace roundel
