#include "base/log.h"

#include <unistd.h>

#include <array>
#include <ctime>

#include "base/file.h"
#include "base/text.h"

namespace roundel {
namespace {

std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  if (localtime_r(&now, &local) == nullptr) return "";
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T ", &local)};
}

}  // namespace

void Log::write(LogLevel level, std::string_view level_name, std::string_view message) const {
  if (level < settings_.level) return;
  write_all(STDERR_FILENO, concat(settings_.hide_time ? "" : timestamp(), "roundel rank ", rank_,
                                  ": ", level_name, ": ", message, "\n"));
}

}  // namespace roundel
