#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "net/control_loop.h"
#include "runtime/init/job.h"
#include "runtime/store/server.h"

namespace roundel {

/// One rank's access to the job's key-value store. The table lives on rank 0, whose `Server`
/// answers even while the application there is busy. Thread-safe.
class Store final : net::ControlLoop::Listener {
 public:
  Store(const Job& job, net::ControlLoop& control_loop, const InterruptCheck& interrupted);

  /// Waits for the reply, and throws if that is an error. Only a `get` can time out; without a
  /// timeout of its own, it does so at the stall deadline.
  store::Reply call(store::Command command, Timeout timeout = std::nullopt);
  /// Fails the calls that are waiting, and all later ones.
  void close(const Error& error);
  /// Whether a thread is waiting for a reply.
  bool is_waiting() {
    const std::scoped_lock lock(mutex_);
    return !calls_.empty();
  }

 private:
  void on_message(Rank from, std::span<const std::byte> message) override;
  void on_bulk_message(Rank from, wire::Bytes message) override;
  void on_truncated_message(Rank from, std::span<const std::byte> start) override;
  void on_closed(Rank peer, std::string_view reason) override;

  /// Whether a long message is on its way to or from rank 0. A reply may be in it or behind it.
  [[nodiscard]] bool is_transferring() const;
  /// Returns nothing if the timeout passes first.
  std::optional<store::Reply> await(std::uint64_t id, Timeout timeout);
  /// On rank 0, once it has left: nobody may ever set a key for which the others wait.
  void watch_for_deadlock(Duration limit);
  void send(store::Command command);
  void deliver(net::BulkMessage reply);

  const Job& job_;
  net::ControlLoop& control_loop_;
  const InterruptCheck& interrupted_;

  /// The control thread takes it, so it is never held while a value is copied.
  std::mutex mutex_;
  std::condition_variable on_reply_;
  std::uint64_t next_id_ = 0;
  /// The replies stay encoded until their callers take them.
  std::map<std::uint64_t, std::optional<net::BulkMessage>> calls_;
  std::optional<Error> close_reason_;

  /// Only on rank 0. It comes last, because its thread uses the other members.
  std::optional<store::Server> server_;
};

}  // namespace roundel
