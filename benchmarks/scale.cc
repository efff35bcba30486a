// Usage: scale_benchmark HOSTS RANKS_PER_HOST TENSOR_SIZE... Prints the coordinator's messages,
// bytes and seconds for one simulated step, first with votes and then without.

#include <cstdio>
#include <span>
#include <vector>

#include "test/controller/steady_job.h"

int main(int argc, char** argv) {
  const std::span arguments(argv, static_cast<std::size_t>(argc));
  if (arguments.size() < 4) return 2;
  std::vector<std::int64_t> counts;
  for (const char* count : arguments.subspan(3)) counts.push_back(std::stoll(count));
  for (const bool has_votes : {true, false}) {
    const auto [messages, bytes, time] = roundel::simulation::measure_steady_step(
        {std::stoi(arguments[1]), std::stoi(arguments[2]), /*has_relays=*/true, has_votes}, counts);
    std::printf("%zu %zu %g\n", messages, bytes, std::chrono::duration<double>(time).count());
  }
}
