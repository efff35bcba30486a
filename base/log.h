#pragma once

#include <cstdint>
#include <string_view>

#include "base/ids.h"

namespace roundel {

enum class LogLevel : std::uint8_t { trace, debug, info, warning, error, fatal };

struct LogSettings {
  LogLevel level = LogLevel::warning;
  bool hide_time = false;
};

/// Writes each message to standard error in one piece, with any further lines indented. Any thread
/// may call it.
class Log {
 public:
  Log(LogSettings settings, Rank rank) : settings_(settings), rank_(rank) {}

  [[nodiscard]] bool shows(LogLevel level) const { return level >= settings_.level; }

  void trace(std::string_view message) const { write(LogLevel::trace, "trace", message); }
  void debug(std::string_view message) const { write(LogLevel::debug, "debug", message); }
  void info(std::string_view message) const { write(LogLevel::info, "info", message); }
  void warning(std::string_view message) const { write(LogLevel::warning, "warning", message); }

 private:
  void write(LogLevel level, std::string_view level_name, std::string_view message) const;

  LogSettings settings_;
  Rank rank_;
};

}  // namespace roundel
