#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace roundel::launcher {

/// The limit for a list of hosts or a config file. It allows a long line for each rank.
inline constexpr std::size_t kMaxTextMebibytes = 4;

/// Throws, naming the file, if it cannot be read or is longer than the limit.
std::string read_file(const std::string& path,
                      std::optional<std::size_t> max_mebibytes = std::nullopt);

/// Normalizes text to UTF-8 with plain newlines and spaces, and no byte order mark. Throws, naming
/// `source`, if the bytes are not text.
std::string plain_text(std::string text, const std::string& source);

inline std::string read_text(const std::string& path) {
  return plain_text(read_file(path, kMaxTextMebibytes), path);
}

}  // namespace roundel::launcher
