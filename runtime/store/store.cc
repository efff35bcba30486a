#include "runtime/store/store.h"

#include <algorithm>
#include <utility>

namespace roundel {

using store::Command;
using store::Reply;
using store::Verb;

namespace {

constexpr Duration kTimeToAnswer = std::chrono::seconds(5);
/// A transfer that has made no progress for this long is not worth waiting for.
constexpr Duration kMaxFragmentGap = std::chrono::seconds(1);

/// Only rank 0's replies to itself have a body, which is the table's own data.
Reply decode_reply(const net::BulkMessage& message) {
  return message.body ? wire::decode<Reply>(message.joined()) : wire::decode<Reply>(message.head);
}

/// Tells a fault from rank 0's own shutdown, after which it still serves the others.
bool has_halted(const Error& close_reason) {
  return close_reason.code() != ErrorCode::not_initialized;
}

}  // namespace

Store::Store(const Job& job, net::ControlLoop& control_loop, const InterruptCheck& interrupted)
    : job_(job), control_loop_(control_loop), interrupted_(interrupted) {
  if (job.launch_info.rank == kCoordinatorRank) {
    server_.emplace(job.topology, [this](Rank to, net::BulkMessage reply) {
      if (to == kCoordinatorRank) return deliver(std::move(reply));
      control_loop_.send_bulk(to, net::Channel::store, std::move(reply));
    });
  }
  control_loop_.listen(net::Channel::store, *this);
}

Reply Store::call(Command command, Timeout timeout) {
  const bool is_get = command.verb == Verb::get;
  if (is_get && !timeout) timeout = job_.settings.stall_deadline;
  const std::string label = command.label();
  const std::string key = command.key;

  std::unique_lock lock(mutex_);
  if (close_reason_) throw close_reason_->about(label, key);
  const std::uint64_t id = command.id = next_id_++;
  calls_.emplace(id, std::nullopt);
  lock.unlock();

  send(std::move(command));
  std::optional<Reply> reply = await(id, timeout);
  if (is_get && !reply) {
    // The value may already be in transit, so ask the table to confirm the cancellation.
    send({.id = id, .verb = Verb::cancel});
    do {
      reply = await(id, kTimeToAnswer);
    } while (!reply && is_transferring());
    if (reply && !reply->error && !reply->value) {
      reply->error.emplace(ErrorCode::timeout,
                           concat("no rank set this key within ", timeout.value_or(Duration())));
    }
  }

  lock.lock();
  calls_.erase(id);
  const bool is_open = !close_reason_;
  // The server takes a rank that has died for one that has left.
  if (!is_open && reply && reply->error && reply->error->code() == ErrorCode::peer) {
    reply->error = close_reason_;
  }
  lock.unlock();
  if (!reply) {
    throw Error(
        ErrorCode::timeout,
        concat(job_.topology.name(kCoordinatorRank), ", which holds the store, does not answer"),
        {kCoordinatorRank})
        .about(label, key);
  }
  if (!reply->error) return std::move(*reply);
  if (is_get && is_open) send({.id = id, .verb = Verb::cancel});
  throw reply->error->about(label, key);
}

void Store::close(const Error& error) {
  std::unique_lock lock(mutex_);
  close_reason_ = error;
  on_reply_.notify_all();
  lock.unlock();
  if (!server_ || has_halted(error)) return;
  server_->record_departure(kCoordinatorRank);
  if (const Timeout limit = job_.settings.deadlock_timeout) watch_for_deadlock(*limit);
}

void Store::watch_for_deadlock(Duration limit) {
  control_loop_.after(std::max(limit / 10, kWaitPeriod), [this, limit] {
    server_->break_deadlock(limit);
    watch_for_deadlock(limit);
  });
}

bool Store::is_transferring() const {
  return !server_ && control_loop_.is_moving_bulk(kMaxFragmentGap);
}

std::optional<Reply> Store::await(std::uint64_t id, Timeout timeout) {
  // The news that the job has ended may overtake the reply.
  const auto is_closed = [this] { return close_reason_ && !is_transferring(); };
  Stopwatch watch;
  for (Duration waited{};; waited = watch.elapsed()) {
    const Duration left = timeout ? *timeout - waited : kWaitPeriod;
    std::unique_lock lock(mutex_);
    std::optional<net::BulkMessage>& reply = calls_.at(id);
    on_reply_.wait_for(lock, std::min(left, kWaitPeriod), [&] { return reply || is_closed(); });
    if (reply) {
      const net::BulkMessage message = std::move(*reply);
      lock.unlock();
      return decode_reply(message);
    }
    if (is_closed()) return Reply{.error = close_reason_};
    if (left <= Duration()) return std::nullopt;
    lock.unlock();
    if (interrupted_ && interrupted_()) {
      return Reply{.error = Error(ErrorCode::interrupted, "interrupted")};
    }
  }
}

void Store::on_message(Rank from, std::span<const std::byte> message) {
  on_bulk_message(from, {message.begin(), message.end()});
}

void Store::on_bulk_message(Rank from, wire::Bytes message) {
  if (server_) return server_->serve(from, std::move(message));
  deliver({.head = std::move(message)});
}

void Store::on_truncated_message(Rank from, std::span<const std::byte> start) {
  const std::uint64_t id = store::id_of(start);
  if (server_) return server_->refuse(from, id, Error(ErrorCode::system, "out of memory"));
  const Error error(ErrorCode::system, "this rank has no memory for the value");
  deliver({.head = wire::encode(Reply{.id = id, .error = error})});
}

void Store::on_closed(Rank peer, std::string_view /*reason*/) {
  std::unique_lock lock(mutex_);
  if (!server_ || (close_reason_ && has_halted(*close_reason_))) return;
  lock.unlock();
  server_->record_departure(peer);
}

void Store::send(Command command) {
  if (server_) return server_->serve(std::move(command));
  control_loop_.send_bulk(kCoordinatorRank, net::Channel::store, {.head = wire::encode(command)});
}

void Store::deliver(net::BulkMessage reply) {
  const std::scoped_lock lock(mutex_);
  // A caller that has given up is no longer listed.
  const auto call = calls_.find(store::id_of(reply.head));
  if (call == calls_.end()) return;
  call->second = std::move(reply);
  on_reply_.notify_all();
}

}  // namespace roundel
