#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <thread>

#include "base/thread_activity.h"
#include "net/connection.h"
#include "net/control_loop.h"
#include "process_sets/rank_state.h"
#include "runtime/init/job.h"
#include "runtime/inspection/blocked_threads.h"

namespace roundel {

/// Tells the coordinator and the launcher what this rank is doing, when they ask. It answers from a
/// thread of its own, because the binding may take long to collect its stacks. Thread-safe.
class Inspector final : net::ControlLoop::Listener {
 public:
  struct Callbacks {
    DescribeThreads describe_threads;
    /// Returns the parts of the state that the runtime knows.
    std::function<RankState()> describe_operations;
    /// On rank 0: fills in the parts that only this rank has.
    std::function<void(Inspection&)> describe_job;
    /// On rank 0: a rank has answered `ask`.
    std::function<void(Rank, RankState)> on_state;
  };

  Inspector(const Job& job, net::ControlLoop& control_loop, const BlockedThreads& blocked_threads,
            Callbacks callbacks);
  ~Inspector() { stop(); }

  /// Only for rank 0. Does not wait.
  void ask(Rank rank);
  /// No callback runs on the inspector's thread after this returns.
  void stop();

 private:
  void on_message(Rank from, std::span<const std::byte> message) override;
  void on_closed(Rank /*peer*/, std::string_view /*reason*/) override {}

  void connect_to_agent(std::string_view address);
  void take_question();
  void serve();
  void answer_coordinator();
  void answer_agent(net::Connection& agent);
  [[nodiscard]] RankState own_state() const;

  bool is_coordinator_;
  net::ControlLoop& control_loop_;
  const BlockedThreads& blocked_threads_;
  Callbacks callbacks_;
  Log log_;

  net::EventLoop loop_;
  std::optional<net::Connection> agent_;
  std::atomic<bool> is_asked_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace roundel
