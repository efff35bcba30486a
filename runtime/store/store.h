#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "net/control_loop.h"
#include "runtime/init/job.h"
#include "runtime/store/table.h"

namespace roundel {

/// One rank's access to the job's key-value store. The table lives on rank 0, whose control thread
/// serves it even while the application there is busy. Thread-safe.
class Store final : net::ControlLoop::Listener {
 public:
  Store(const Job& job, net::ControlLoop& control_loop, const InterruptCheck& interrupted);

  /// Waits for the reply, and throws if that is an error. Only a `get` can time out; without a
  /// timeout of its own, it does so at the stall deadline.
  store::Reply call(store::Command command, Timeout timeout = std::nullopt);
  /// Fails the calls that are waiting, and all later ones.
  void close(const Error& error);

 private:
  void on_message(Rank from, std::span<const std::byte> message) override;
  void on_closed(Rank peer, std::string_view reason) override;

  /// Returns nothing if the timeout passes first.
  std::optional<store::Reply> await(std::unique_lock<std::mutex>& lock, std::uint64_t id,
                                    Timeout timeout);
  void send(store::Command command);
  void serve(store::Table& table, Rank from, store::Command command);
  void answer(std::vector<store::Table::Answer> answers);
  void deliver(store::Reply reply);

  const Job& job_;
  net::ControlLoop& control_loop_;
  const InterruptCheck& interrupted_;

  std::mutex mutex_;
  std::condition_variable on_reply_;
  std::uint64_t next_id_ = 0;
  std::map<std::uint64_t, std::optional<store::Reply>> calls_;
  std::optional<Error> close_reason_;

  /// These are only used on rank 0.
  std::optional<store::Table> table_;
  std::vector<Rank> departed_;
  /// Set once no other rank is left to write a key that is waited for.
  std::optional<Error> no_writers_error_;
};

}  // namespace roundel
