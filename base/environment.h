#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/time.h"

namespace roundel {

/// An environment variable. Each parsing method throws an error that names the variable if the
/// value is invalid.
struct Variable {
  std::string name;
  std::string value;

  [[nodiscard]] std::int64_t integer(std::int64_t min, std::int64_t max) const;
  /// Accepts any number that is not negative.
  [[nodiscard]] double number() const;
  /// Accepts a number of seconds, where 0 means no timeout.
  [[nodiscard]] Timeout timeout() const;
  /// Accepts an integer, and returns whether it is positive.
  [[nodiscard]] bool is_on() const;
  /// Returns the index of the value in `choices`, ignoring case.
  [[nodiscard]] std::size_t choice(std::span<const std::string_view> choices) const;
};

/// A copy of a process's environment.
class Environment {
 public:
  using Values = std::map<std::string, std::string, std::less<>>;

  explicit Environment(Values values) : values_(std::move(values)) {}
  static Environment current();

  /// An empty variable counts as unset.
  [[nodiscard]] std::optional<Variable> find(std::string_view name) const;
  /// Returns an empty string if the variable is unset.
  [[nodiscard]] std::string text(std::string_view name) const;
  /// Finds `ROUNDEL_<name>`, or else `HOROVOD_<name>`.
  [[nodiscard]] std::optional<Variable> setting(std::string_view name) const;
  [[nodiscard]] const Values& values() const { return values_; }

 private:
  Values values_;
};

}  // namespace roundel
