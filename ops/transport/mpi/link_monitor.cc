#include "ops/transport/mpi/link_monitor.h"

#include <algorithm>

#include "base/thread.h"
#include "ops/transport/mpi/library.h"

namespace roundel::mpi {

using namespace std::chrono_literals;

LinkMonitor::LinkMonitor(Plugin& plugin, int ping_tag, int answer_tag, Duration silence_limit)
    : plugin_(plugin),
      ping_tag_(ping_tag),
      answer_tag_(answer_tag),
      period_(std::clamp<Duration>(silence_limit / 20, 10ms, 1s)),
      thread_(start_thread("roundel-ping", [this] { serve(); })) {}

LinkMonitor::~LinkMonitor() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  on_stop_.notify_one();
  thread_.join();
}

Duration LinkMonitor::silence_of(Rank peer) {
  const std::scoped_lock lock(mutex_);
  const auto [silence, is_new] = silences_.try_emplace(peer);
  if (is_new) check(plugin_.signal(peer, ping_tag_));
  return silence->second;
}

void LinkMonitor::serve() {
  std::unique_lock lock(mutex_);
  while (!on_stop_.wait_for(lock, period_, [this] { return is_stopping_; }) && handle_messages()) {
    for (auto& [peer, silence] : silences_) silence += period_;
  }
}

bool LinkMonitor::handle_messages() {
  for (bool found_any = true; found_any;) {
    int asker = -1;
    int answerer = -1;
    if (plugin_.take_signal(ping_tag_, asker) != nullptr ||
        plugin_.take_signal(answer_tag_, answerer) != nullptr ||
        (asker >= 0 && plugin_.signal(asker, answer_tag_) != nullptr)) {
      return false;
    }
    silences_.erase(answerer);
    found_any = asker >= 0 || answerer >= 0;
  }
  return true;
}

}  // namespace roundel::mpi
