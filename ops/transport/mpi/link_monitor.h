#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "base/ids.h"
#include "base/time.h"
#include "ops/transport/mpi/plugin.h"

namespace roundel::mpi {

/// Finds broken links, which MPI never reports. A rank that waits long for a peer pings it through
/// MPI, so the ping takes the same path as the data. Each rank's monitor answers pings on a thread
/// of its own, however busy the rank is. Thread-safe.
class LinkMonitor : NonMovable {
 public:
  /// The thread looks for messages many times within `silence_limit`.
  LinkMonitor(Plugin& plugin, int ping_tag, int answer_tag, Duration silence_limit);
  ~LinkMonitor();

  /// Pings `peer` unless a ping is under way. Returns how long that ping has gone unanswered.
  Duration silence_of(Rank peer);

 private:
  void serve();
  /// Returns false once MPI has failed or been finalized.
  bool handle_messages();

  Plugin& plugin_;
  int ping_tag_;
  int answer_tag_;
  Duration period_;

  std::mutex mutex_;
  std::condition_variable on_stop_;
  bool is_stopping_ = false;
  /// Counted in periods of the thread, so that time for which this process was stopped is left out.
  std::map<Rank, Duration> silences_;
  std::thread thread_;
};

}  // namespace roundel::mpi
