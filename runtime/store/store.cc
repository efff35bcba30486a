#include "runtime/store/store.h"

#include <algorithm>
#include <utility>

namespace roundel {

using store::Command;
using store::Reply;
using store::Verb;

namespace {

/// Enough for the largest value to arrive.
constexpr Duration kTimeToAnswer = std::chrono::seconds(5);

}  // namespace

Store::Store(const Job& job, net::ControlLoop& control_loop, const InterruptCheck& interrupted)
    : job_(job), control_loop_(control_loop), interrupted_(interrupted) {
  if (job.launch_info.rank == kCoordinatorRank) table_.emplace();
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
  send(std::move(command));
  std::optional<Reply> reply = await(lock, id, timeout);
  if (is_get && !reply) {
    // The value may already be in transit, so ask the table to confirm the cancellation.
    send({.id = id, .verb = Verb::cancel});
    reply = await(lock, id, kTimeToAnswer);
    if (reply && !reply->error && !reply->value) {
      reply->error.emplace(ErrorCode::timeout,
                           concat("no rank set this key within ", timeout.value_or(Duration())));
    }
  }
  calls_.erase(id);
  if (!reply) {
    throw Error(
        ErrorCode::timeout,
        concat(job_.topology.name(kCoordinatorRank), ", which holds the store, does not answer"),
        {kCoordinatorRank})
        .about(label, key);
  }
  if (!reply->error) return std::move(*reply);
  if (is_get && !close_reason_) send({.id = id, .verb = Verb::cancel});
  throw reply->error->about(label, key);
}

void Store::close(const Error& error) {
  const std::scoped_lock lock(mutex_);
  close_reason_ = error;
  on_reply_.notify_all();
}

std::optional<Reply> Store::await(std::unique_lock<std::mutex>& lock, std::uint64_t id,
                                  Timeout timeout) {
  std::optional<Reply>& reply = calls_.at(id);
  Stopwatch watch;
  for (Duration waited{};; waited = watch.elapsed()) {
    const Duration left = timeout ? *timeout - waited : kWaitPeriod;
    on_reply_.wait_for(lock, std::min(left, kWaitPeriod), [&] { return reply || close_reason_; });
    if (reply) return std::move(reply);
    if (close_reason_) return Reply{.error = close_reason_};
    if (left <= Duration()) return std::nullopt;
    lock.unlock();
    const bool interrupted = interrupted_ && interrupted_();
    lock.lock();
    if (interrupted) return Reply{.error = Error(ErrorCode::interrupted, "interrupted")};
  }
}

void Store::on_message(Rank from, std::span<const std::byte> message) {
  const std::scoped_lock lock(mutex_);
  if (table_) return serve(*table_, from, wire::decode<store::Command>(message));
  deliver(wire::decode<store::Reply>(message));
}

void Store::on_closed(Rank peer, std::string_view /*evidence*/) {
  const std::scoped_lock lock(mutex_);
  if (!table_ || close_reason_) return;
  departed_.insert(std::ranges::upper_bound(departed_, peer), peer);
  if (std::ssize(departed_) + 1 < job_.topology.size()) return;
  no_writers_error_.emplace(ErrorCode::peer,
                            concat(job_.topology.name(departed_), " left without setting this key"),
                            departed_);
  answer(table_->fail_waiting(*no_writers_error_));
}

void Store::send(Command command) {
  if (table_) return serve(*table_, kCoordinatorRank, std::move(command));
  control_loop_.send(kCoordinatorRank, net::Channel::store, wire::encode(command));
}

void Store::serve(store::Table& table, Rank from, Command command) {
  answer(table.apply(from, std::move(command)));
  if (no_writers_error_) answer(table.fail_waiting(*no_writers_error_));
}

void Store::answer(std::vector<store::Table::Answer> answers) {
  for (auto& [to, reply] : answers) {
    if (to == kCoordinatorRank) {
      deliver(std::move(reply));
    } else {
      control_loop_.send(to, net::Channel::store, wire::encode(reply));
    }
  }
}

void Store::deliver(Reply reply) {
  // A caller that has given up is no longer listed.
  const auto call = calls_.find(reply.id);
  if (call == calls_.end()) return;
  call->second = std::move(reply);
  on_reply_.notify_all();
}

}  // namespace roundel
