#include "runtime/store/table.h"

#include <array>
#include <cstring>
#include <utility>

#include "ops/kernels/reduce.h"

namespace roundel::store {
namespace {

std::size_t cost(const std::string& key, const Value& value) {
  constexpr std::size_t kBookkeeping = 256;
  return kBookkeeping + key.size() + value.data.size();
}

std::int64_t integer_of(const Value& value) {
  std::int64_t integer = 0;
  std::memcpy(&integer, value.data.data(), sizeof(integer));
  return integer;
}

}  // namespace

std::vector<Table::Answer> Table::apply(Rank from, Command command) {
  std::vector<Answer> answers;
  if (command.verb == Verb::get) {
    waiters_.emplace(command.key, Waiter{from, command.id});
  } else if (command.verb == Verb::cancel) {
    const auto is_cancelled = [&](const auto& waiting) {
      return waiting.second.rank == from && waiting.second.id == command.id;
    };
    if (std::erase_if(waiters_, is_cancelled) != 0) answers.push_back({from, {.id = command.id}});
  } else {
    answers.push_back(change(from, command));
  }

  if (const SharedValue value = find(command.key)) {
    const auto [first, last] = waiters_.equal_range(command.key);
    for (auto waiting = first; waiting != last; ++waiting) {
      answers.push_back({waiting->second.rank, {.id = waiting->second.id}, value});
    }
    waiters_.erase(first, last);
  }
  return answers;
}

std::vector<Table::Answer> Table::fail_waiting(const Error& error) {
  std::vector<Answer> answers;
  for (const auto& [key, waiter] : std::exchange(waiters_, {})) {
    answers.push_back({waiter.rank, {.id = waiter.id, .error = error}});
  }
  return answers;
}

std::set<Rank> Table::waiting_ranks() const {
  std::set<Rank> ranks;
  for (const auto& [key, waiter] : waiters_) ranks.insert(waiter.rank);
  return ranks;
}

Table::Answer Table::change(Rank from, Command& command) try {
  if (command.verb == Verb::erase) return {from, {.id = command.id, .changed = erase(command.key)}};
  if (!command.value) throw invalid_argument("it needs a value");
  if (command.verb == Verb::compare_set) {
    const SharedValue current = find(command.key);
    if (current == nullptr ? command.expected.has_value() : *current != command.expected) {
      return {from, {.id = command.id}};
    }
  }
  const bool is_add = command.verb == Verb::add;
  if (is_add) command.value = sum(command.key, std::move(*command.value));
  const auto value = std::make_shared<const Value>(std::move(*command.value));
  put(command.key, value);
  return {from, {.id = command.id, .changed = true}, is_add ? value : nullptr};
} catch (...) {
  return {from, {.id = command.id, .error = current_error()}};
}

Value Table::sum(const std::string& key, Value delta) const {
  if ((delta.kind != ValueKind::integer && delta.kind != ValueKind::array) ||
      delta.type.dtype == DType::boolean || is_float8(delta.type.dtype)) {
    throw invalid_argument("cannot add ", delta.description());
  }
  const SharedValue current = find(key);
  if (current == nullptr) return delta;
  if (current->kind != delta.kind || current->type != delta.type) {
    throw invalid_argument("cannot add ", delta.description(), " to ", current->description());
  }
  if (std::int64_t total = 0;
      delta.kind == ValueKind::integer &&
      __builtin_add_overflow(integer_of(*current), integer_of(delta), &total)) {
    throw invalid_argument(integer_of(*current), " + ", integer_of(delta),
                           " does not fit in 64 bits");
  }
  Value total{.kind = delta.kind, .type = delta.type, .data = wire::Bytes(delta.data.size())};
  if (total.data.empty()) return total;
  const std::array<const std::byte*, 2> sources{current->data.data(), delta.data.data()};
  kernels::reduce(delta.type.dtype, {.op = ReduceOp::sum},
                  {.sources = sources, .into = total.data});
  return total;
}

void Table::put(const std::string& key, SharedValue value) {
  const SharedValue old = find(key);
  const std::size_t used = used_ - (old != nullptr ? cost(key, *old) : 0) + cost(key, *value);
  if (used > capacity_) {
    throw invalid_argument("the store is full: it holds ", used_, " of ", capacity_,
                           " bytes. Delete keys that are no longer needed");
  }
  values_.insert_or_assign(key, std::move(value));
  used_ = used;
}

bool Table::erase(const std::string& key) {
  const auto node = values_.extract(key);
  if (node) used_ -= cost(key, *node.mapped());
  return !node.empty();
}

SharedValue Table::find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? nullptr : found->second;
}

}  // namespace roundel::store
