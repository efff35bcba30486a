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

/// Messages quote tensors' names, which must not be able to start a line or control the terminal.
std::string escape_controls(std::string_view message) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string escaped;
  for (const char letter : message) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 0x20 || byte == 0x7F) {
      escaped += {'\\', 'x', kDigits[byte / 16U], kDigits[byte % 16U]};
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

}  // namespace

void Log::write(LogLevel level, std::string_view level_name, std::string_view message) const {
  if (!shows(level)) return;
  const std::string time = settings_.hide_time ? "" : timestamp(shows(LogLevel::debug));
  write_all(STDERR_FILENO, concat(time, "roundel rank ", rank_, ": ", level_name, ": ",
                                  escape_controls(message), "\n"));
}

}  // namespace roundel
