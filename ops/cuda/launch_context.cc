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
  // NCCL launches from a thread of its own, which mostly takes less than a sleep does.
  if (spin_until(spin, ready)) return;
  for (Stopwatch watch; !ready(); on_wait()) {
    throw_if_interrupted();
    std::this_thread::sleep_for(nap_after(watch.elapsed()));
  }
}

void LaunchContext::run_on_host(Work& work, std::vector<std::int64_t> rows) const {
  const Batch on_host{.rows = std::move(rows), .joined = batch.joined};
  execute(on_host, std::array{&work}, context.set(), context.own_rank(), context.fabric(), on_wait);
}

Duration nap_after(Duration waited) {
  return std::clamp<Duration>(waited / 8, 10us, 1ms);
}

}  // namespace roundel::cuda
