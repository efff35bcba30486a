#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace roundel::launcher {

/// An option that sets an environment variable for the ranks, as a flag or in the config file.
struct Tunable {
  enum class Kind : std::uint8_t {
    count,
    number,
    megabytes,
    text,
    log_level,
    torch_backend,
    toggle,
    /// A toggle whose key in the config file means the opposite of its flag.
    inverted_toggle,
  };

  /// In CLI11's notation, where "!" marks the flag that switches a toggle off.
  std::string_view flags;
  /// The variable's name without the prefix "ROUNDEL_" or "HOROVOD_".
  std::string_view variable;
  /// The key in the config file.
  std::string_view key;
  Kind kind;
  /// Empty if the option has no effect in Roundel.
  std::string_view help;

  [[nodiscard]] bool is_toggle() const { return kind >= Kind::toggle; }
  [[nodiscard]] std::string_view flag() const { return flags.substr(0, flags.find(',')); }
  /// What stands for the value in the help.
  [[nodiscard]] const char* placeholder() const;
  /// Converts the user's text to the variable's value. Throws if the text does not fit `kind`.
  [[nodiscard]] std::string convert(const std::string& written) const;
};

std::span<const Tunable> tunables();

/// The values of the variables that the user has set.
using Tuning = std::map<const Tunable*, std::string>;

}  // namespace roundel::launcher
