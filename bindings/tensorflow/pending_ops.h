#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "bindings/tensorflow/call.h"

namespace roundel::tf {

/// Ends a kernel's run. It gets null on success.
using Finish = std::function<void(const Failure*)>;

/// The collectives that graphs have started and that no thread of the program waits for. It does in
/// their place what a waiting thread would: keeps timeouts, and says when the rank is blocked.
///
/// It also holds a failure back until the rest of that run of the graph has come to a stop, since
/// TensorFlow starts no node once one has failed. Otherwise ranks would get different distances,
/// and a collective that only some had reached would pair with the next run's on the others.
///
/// Thread-safe. It has a thread, which sleeps while there is nothing in flight.
class PendingOps {
 public:
  /// Never destroyed, since the runtime may call back until the process ends.
  static PendingOps& instance();

  /// Calls `finish` exactly once, on any thread.
  void start(const Node& node, Context* context, const Finish& finish);

 private:
  using Clock = std::chrono::steady_clock;
  struct Flight;
  using FlightList = std::list<std::shared_ptr<Flight>>;

  /// One run of a graph.
  struct Step {
    /// The oldest first.
    FlightList pending;
    FlightList failed;
    Clock::time_point last_change;
    /// Whether other ranks may never submit what is pending.
    bool hopeless = false;
  };

  PendingOps() = default;

  void submit(const std::shared_ptr<Flight>& flight);
  void land(Flight& flight, const roundel_error* error);
  void watch();
  /// For a step in which nothing has happened for a while.
  static void review(Step& step, bool stopped, FlightList& to_report);
  /// On a thread of its own. Returns whether that has begun.
  static bool wait_for(const std::shared_ptr<Flight>& flight, double timeout);

  std::mutex mutex_;
  std::condition_variable has_steps_;
  std::map<std::int64_t, Step> steps_;
  bool watching_ = false;
};

}  // namespace roundel::tf
