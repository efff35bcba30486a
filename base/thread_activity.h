#pragma once

#include <functional>
#include <string>
#include <vector>

namespace roundel {

/// What a binding knows about the threads of its language. See `roundel_threads`.
struct ThreadDescription {
  std::string stacks;
  std::vector<int> program;
  std::vector<int> background;
  bool is_active = false;
};

using DescribeThreads = std::function<ThreadDescription()>;

/// Whether a thread of this process is busy with anything but waiting for another thread, and so
/// may still call a collective. Roundel's own threads do not count. This asks the kernel several
/// times, and takes some milliseconds.
bool has_active_thread(const ThreadDescription& description);

}  // namespace roundel
