#include "base/log.h"

#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

namespace roundel {
namespace {

std::string timestamp(bool with_microseconds) {
  const auto now = std::chrono::system_clock::now();
  const auto microseconds = now.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000;
  const std::string fraction = "." + to_text(1'000'000 + microseconds).substr(1);
  return concat(local_time(now, "%F %T"), with_microseconds ? fraction : "", " ");
}

}  // namespace

void Log::write(LogLevel level, std::string_view level_name, std::string_view message) const {
  if (!shows(level)) return;
  const std::string time = settings_.hide_time ? "" : timestamp(shows(LogLevel::debug));
  const std::string lines = replaced(escape_controls(message, Newlines::keep), "\n", "\n ");
  write_all(STDERR_FILENO,
            concat(time, "roundel rank ", rank_, ": ", level_name, ": ", lines, "\n"));
}

}  // namespace roundel
