#include "base/process_limits.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "base/text.h"

namespace roundel {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

/// Version 2 has both numbers in one file, and version 1 a file for each. No limit is "max" or -1.
double quota_of(const std::filesystem::path& cgroup) {
  double time = 0;
  double period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> time >> period)) {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> time;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? time / period : kUnlimited;
}

}  // namespace

std::vector<int> allowed_processors() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return {};
  std::vector<int> processors;
  for (std::size_t processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &allowed)) processors.push_back(static_cast<int>(processor));
  }
  return processors;
}

double cpu_quota(const std::filesystem::path& root) {
  double quota = kUnlimited;
  std::ifstream cgroups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(cgroups, number, ':') && std::getline(cgroups, controllers, ':') &&
         std::getline(cgroups, path)) {
    if (!controllers.empty() && std::ranges::count(split(controllers, ','), "cpu") == 0) continue;
    // A parent's quota counts too. In a container, the mount itself is the process's cgroup.
    std::filesystem::path cgroup = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    quota = std::min(quota, quota_of(cgroup));
    for (const auto& name : std::filesystem::path(path).relative_path()) {
      quota = std::min(quota, quota_of(cgroup /= name));
    }
  }
  return quota;
}

std::size_t raise_open_file_limit(std::size_t wanted) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::clamp<rlim_t>(wanted, files.rlim_cur, files.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur;
}

}  // namespace roundel
