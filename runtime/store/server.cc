#include "runtime/store/server.h"

#include <algorithm>
#include <set>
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
  run_command(from, id, is_long_message, [this, from, message = std::move(message)]() mutable {
    apply(from, wire::decode<Command>(std::exchange(message, {})));
  });
}

void Server::serve(Command command) {
  const bool has_long_value = is_long(command.value) || is_long(command.expected);
  const std::uint64_t id = command.id;
  run_command(kCoordinatorRank, id, has_long_value, [this, command = std::move(command)]() mutable {
    apply(kCoordinatorRank, std::move(command));
  });
}

void Server::refuse(Rank from, std::uint64_t id, const Error& error) {
  answer({{from, {.id = id, .error = error}}});
}

void Server::record_departure(Rank rank) {
  run(/*takes_long=*/false, [this, rank] {
    departed_.insert(std::ranges::upper_bound(departed_, rank), rank);
    if (std::ssize(departed_) + 1 < topology_.size()) return;
    answer(table_.fail_waiting(no_writers_error()));
  });
}

void Server::break_deadlock(Duration limit) {
  run(/*takes_long=*/false, [this, limit] {
    if (Clock::now() - last_command_at_ < limit) return;
    std::set<Rank> idle = table_.waiting_ranks();
    idle.insert(departed_.begin(), departed_.end());
    if (std::ssize(idle) == topology_.size()) answer(table_.fail_waiting(no_writers_error()));
  });
}

void Server::run_command(Rank from, std::uint64_t id, bool takes_long,
                         std::function<void()> task) try {
  run(takes_long, [this, from, id, task = std::move(task)] {
    try {
      task();
    } catch (...) {
      refuse(from, id, current_error());
    }
  });
} catch (...) {
  refuse(from, id, current_error());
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
  answer(std::move(answers));
  last_command_at_ = Clock::now();
  const bool is_alone = !departed_.empty() && std::ssize(departed_) + 1 >= topology_.size();
  if (is_alone && !table_.waiting_ranks().empty()) answer(table_.fail_waiting(no_writers_error()));
}

Error Server::no_writers_error() const {
  return {ErrorCode::peer, concat(topology_.name(departed_), " left without setting this key"),
          departed_};
}

void Server::answer(std::vector<Table::Answer> answers) {
  for (Table::Answer& each : answers) {
    // The caller must not take rank 0's lack of memory for its own.
    if (std::optional<Error>& error = each.reply.error;
        error && error->code() == ErrorCode::system) {
      error = Error(each.to == kCoordinatorRank ? ErrorCode::system : ErrorCode::peer,
                    concat(topology_.name(kCoordinatorRank),
                           ", which holds the store, failed: ", error->what()),
                    {kCoordinatorRank});
    }
    send_(each.to, to_message(each));
  }
}

}  // namespace roundel::store
