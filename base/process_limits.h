#pragma once

#include <cstddef>
#include <filesystem>
#include <vector>

// The resources that the system grants this process.
namespace roundel {

/// The processors that the calling thread may run on.
std::vector<int> allowed_processors();

/// The CPUs' worth of time that this process's cgroups allow, or infinity. /proc and /sys are read
/// under `root`.
double cpu_quota(const std::filesystem::path& root = "/");

/// Raises the limit on open files to `wanted`, as far as the hard limit allows. Returns the limit.
std::size_t raise_open_file_limit(std::size_t wanted);

}  // namespace roundel
