#pragma once

#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "net/event_loop.h"
#include "net/fragments.h"
#include "process_sets/topology.h"
#include "runtime/store/table.h"

namespace roundel::store {

/// Runs the commands of all ranks on rank 0's table, in the order of their arrival. Thread-safe.
///
/// No call takes long, so that the control thread may make them. A short command runs at once.
/// A long one, and any that arrives meanwhile, runs on a thread that starts when first needed.
class Server : NonMovable {
 public:
  /// Takes an encoded `Reply`. It must not call the server.
  using Send = std::function<void(Rank to, net::BulkMessage reply)>;

  Server(Topology topology, Send send) : topology_(std::move(topology)), send_(std::move(send)) {}
  ~Server();

  /// Takes an encoded `Command`.
  void serve(Rank from, wire::Bytes message);
  /// Takes a command of rank 0.
  void serve(Command command);
  /// Answers a command that could not be run.
  void refuse(Rank from, std::uint64_t id, const Error& error);
  /// Once only one rank is left, a `get` fails if it would have to wait.
  void record_departure(Rank rank);
  /// Fails the waiting `get`s if every remaining rank has one, and no command has come for `limit`.
  void break_deadlock(Duration limit);

 private:
  /// Runs `task`, and answers the command with the error if that or starting the thread fails.
  void run_command(Rank from, std::uint64_t id, bool takes_long, std::function<void()> task);
  void run(bool takes_long, std::function<void()> task);
  void apply(Rank from, Command command);
  [[nodiscard]] Error no_writers_error() const;
  void answer(std::vector<Table::Answer> answers);

  Topology topology_;
  Send send_;

  std::mutex mutex_;
  /// The tasks that the thread has yet to finish.
  std::size_t queued_ = 0;
  net::EventLoop loop_;
  std::thread thread_;

  /// Only tasks use these.
  Table table_;
  std::vector<Rank> departed_;
  Clock::time_point last_command_at_;
};

}  // namespace roundel::store
