#include "base/process_limits.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <map>
#include <string>

#include "base/text.h"

namespace roundel {
namespace {

double quota_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = concat(testing::TempDir(), "cgroups-", ::getpid());
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  const double quota = cpu_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(CpuQuota, IsTheSmallestOfACgroupAndItsParents) {
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/pod/worker\n"},
                        {"sys/fs/cgroup/pod/cpu.max", "150000 100000\n"},
                        {"sys/fs/cgroup/pod/worker/cpu.max", "max 100000\n"}}),
            1.5);
}

TEST(CpuQuota, IsFoundInAContainerOfVersionOne) {
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            2);
}

TEST(CpuQuota, IsInfiniteWithoutALimit) {
  EXPECT_TRUE(std::isinf(quota_with({})));
  EXPECT_TRUE(std::isinf(quota_with({{"proc/self/cgroup", "1:cpu:/\n"},
                                     {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                                     {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}})));
}

}  // namespace
}  // namespace roundel
