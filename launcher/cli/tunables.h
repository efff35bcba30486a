#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace roundel::launcher {

/// An option of horovodrun that does nothing but set a variable for the ranks.
struct Tunable {
  enum class Kind : std::uint8_t {
    count,
    number,
    megabytes,
    text,
    log_level,
    toggle,
    /// Its key in the config file says the opposite of its flag.
    inverted_toggle,
  };

  /// In CLI11's notation, where "!" marks the flag that switches it off.
  std::string_view flags;
  /// After "ROUNDEL_" and "HOROVOD_".
  std::string_view variable;
  /// In the config file.
  std::string_view key;
  Kind kind;
  /// Empty if it has no meaning in Roundel.
  std::string_view help;

  [[nodiscard]] bool is_toggle() const { return kind >= Kind::toggle; }
  [[nodiscard]] std::string_view flag() const { return flags.substr(0, flags.find(',')); }
  /// The variable's value for what the user has written. Throws if that is not of this kind.
  [[nodiscard]] std::string convert(const std::string& written) const;
};

std::span<const Tunable> tunables();

/// The values of the variables that the user has set.
using Tuning = std::map<const Tunable*, std::string>;

}  // namespace roundel::launcher
