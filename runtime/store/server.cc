#include "runtime/store/server.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"

namespace roundel::store {
namespace {

/// Copying or adding this much takes about as long as waking a thread.
constexpr std::size_t kMaxShortBytes = std::size_t{64} << 10;

bool is_long(const std::optional<Value>& value) {
  return value && value->data.size() > kMaxShortBytes;
}

net::BulkMessage to_message(const Table::Answer& answer) {
  if (!answer.value) return {.head = wire::encode(answer.reply)};
  return {.head = encode_without_data(answer.reply, *answer.value),
          .body = {answer.value, &answer.value->data}};
}

}  // namespace

Server::~Server() {
  loop_.stop();
  if (thread_.joinable()) thread_.join();
}

void Server::serve(Rank from, wire::Bytes message) {
  const bool is_long_message = message.size() > kMaxShortBytes;
  const std::uint64_t id = id_of(message);
  run(is_long_message, [this, from, id, message = std::move(message)]() mutable {
    try {
      apply(from, wire::decode<Command>(std::exchange(message, {})));
    } catch (...) {
      answer({{from, {.id = id, .error = current_error()}}});
    }
  });
}

void Server::serve(Command command) {
  const bool has_long_value = is_long(command.value) || is_long(command.expected);
  run(has_long_value, [this, command = std::move(command)]() mutable {
    apply(kCoordinatorRank, std::move(command));
  });
}

void Server::record_departure(Rank rank) {
  run(/*takes_long=*/false, [this, rank] {
    departed_.insert(std::ranges::upper_bound(departed_, rank), rank);
    if (std::ssize(departed_) + 1 < topology_.size()) return;
    no_writers_error_.emplace(ErrorCode::peer,
                              concat(topology_.name(departed_), " left without setting this key"),
                              departed_);
    answer(table_.fail_waiting(*no_writers_error_));
  });
}

void Server::run(bool takes_long, std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (!takes_long && queued_ == 0) return task();
  if (!thread_.joinable()) thread_ = start_thread("roundel-store", [this] { loop_.run(); });
  loop_.post([this, task = std::move(task)] {
    task();
    const std::scoped_lock finished(mutex_);
    --queued_;
  });
  ++queued_;
}

void Server::apply(Rank from, Command command) {
  std::vector<Table::Answer> answers = table_.apply(from, std::move(command));
  // Once the writer or rank 0 has its reply, it may end the job. The others' must be on their way.
  std::ranges::stable_partition(answers, [from](const Table::Answer& each) {
    return each.to != from && each.to != kCoordinatorRank;
  });
  answer(answers);
  if (no_writers_error_) answer(table_.fail_waiting(*no_writers_error_));
}

void Server::answer(const std::vector<Table::Answer>& answers) {
  for (const Table::Answer& each : answers) send_(each.to, to_message(each));
}

}  // namespace roundel::store
