// Usage: bootstrap_benchmark RANKS. Runs init's exchanges for that many ranks, 8 on each pretend
// host, as threads that connect over loopback. Prints the most bytes that any rank has sent, and
// the most processor seconds that any has used.

#include "net/bootstrap/bootstrap.h"

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <future>
#include <span>

#include "base/process_limits.h"
#include "net/authentication.h"

namespace roundel::net {
namespace {

constexpr Rank kRanksPerHost = 8;

struct Cost {
  std::size_t bytes = 0;
  double seconds = 0;
};

/// Makes the same calls as `join_job` does for a job over TCP with relays.
Cost run_rank(LaunchInfo launch_info) {
  const Rank leader = launch_info.rank / kRanksPerHost * kRanksPerHost;
  launch_info.host = concat("node-", leader / kRanksPerHost, ".cluster.example");
  Bootstrap bootstrap(
      {.launch_info = launch_info, .own_info = {.host = launch_info.host}, .on_wait = [] {}});
  bootstrap.scatter(std::vector<std::string>(bootstrap.peers().size(), "yes"));
  bootstrap.broadcast(join(bootstrap.gather(""), ""));
  bootstrap.fetch(leader, "@roundel-" + random_token());
  bootstrap.broadcast(join(bootstrap.gather("10.100.100.100:40000,10.200.200.200:40000"), " "));
  bootstrap.fetch(leader, "@roundel-" + random_token());
  const std::vector<Link> links = bootstrap.finish();
  timespec used{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return {bootstrap.bytes_sent(),
          static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9};
}

void measure(Rank size) {
  raise_open_file_limit(8 * static_cast<std::size_t>(size) + 64);
  const File port = reserve(Address::parse("127.0.0.1:0"));
  LaunchInfo job{.size = size, .address = to_text(Address::of(port)), .token = random_token()};
  std::vector<std::future<Cost>> ranks;
  for (; job.rank < size; ++job.rank)
    ranks.push_back(std::async(std::launch::async, run_rank, job));
  Cost most;
  for (std::future<Cost>& rank : ranks) {
    const Cost cost = rank.get();
    most = {std::max(most.bytes, cost.bytes), std::max(most.seconds, cost.seconds)};
  }
  std::printf("%zu %g\n", most.bytes, most.seconds);
}

}  // namespace
}  // namespace roundel::net

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  roundel::net::measure(std::stoi(std::span(argv, 2).back()));
}
