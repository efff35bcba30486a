#include "base/environment.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace roundel {
namespace {

Error refusal(const Variable& variable, std::string_view expected) {
  return invalid_argument(variable.name, " is \"", variable.value, "\"; it must be ", expected);
}

}  // namespace

std::int64_t Variable::integer(std::int64_t min, std::int64_t max) const {
  const auto number = parse_number<std::int64_t>(value);
  if (number && *number >= min && *number <= max) return *number;
  throw refusal(*this, concat("a whole number from ", min, " to ", max));
}

double Variable::number() const {
  const auto parsed = parse_number<double>(value);
  if (parsed && *parsed >= 0) return *parsed;
  throw refusal(*this, "a number, 0 or more");
}

Timeout Variable::timeout() const {
  return number() == 0 ? std::nullopt : timeout_from_seconds(number());
}

bool Variable::is_on() const {
  if (const auto number = parse_number<std::int64_t>(value)) return *number > 0;
  throw refusal(*this, "0 or 1");
}

std::size_t Variable::choice(std::span<const std::string_view> choices) const {
  const auto found = std::ranges::find(choices, lower_case(value));
  if (found == choices.end()) throw refusal(*this, concat("one of ", join(choices, ", ")));
  return static_cast<std::size_t>(found - choices.begin());
}

Environment Environment::current() {
  Values values;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals == std::string_view::npos) continue;
    values.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return Environment(std::move(values));
}

std::optional<Variable> Environment::find(std::string_view name) const {
  const auto found = values_.find(name);
  if (found == values_.end() || found->second.empty()) return std::nullopt;
  return Variable{found->first, found->second};
}

std::string Environment::text(std::string_view name) const {
  return find(name).value_or(Variable{}).value;
}

std::optional<Variable> Environment::setting(std::string_view name) const {
  if (auto ours = find(concat("ROUNDEL_", name))) return ours;
  return find(concat("HOROVOD_", name));
}

}  // namespace roundel
