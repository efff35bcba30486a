#include "ops/cuda/launch_context.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/thread.h"
#include "ops/collectives/execute.h"

namespace roundel::cuda {

using namespace std::chrono_literals;

void LaunchContext::throw_if_interrupted() const {
  if (interrupted) throw Error(ErrorCode::aborted, "the transfer was interrupted");
}

void LaunchContext::await(const std::function<bool()>& ready) const {
  // Spin first: NCCL's own thread usually finishes a launch in less time than a sleep takes.
  if (spin_until(spin, ready)) return;
  for (Stopwatch watch; !ready(); on_wait()) {
    throw_if_interrupted();
    std::this_thread::sleep_for(poll_interval(watch.elapsed()));
  }
}

void LaunchContext::run_on_host(Work& work, const std::vector<std::int64_t>& rows) const {
  Batch on_host{.joined = batch.joined};
  for (const std::int64_t count : rows) on_host.rows.append(count);
  execute(on_host, std::array{&work}, collective.set(), collective.own_rank(), collective.fabric(),
          on_wait);
}

Duration poll_interval(Duration waited) {
  return std::clamp<Duration>(waited / 8, 10us, 1ms);
}

}  // namespace roundel::cuda
