#pragma once

#include <string>

namespace roundel::launcher {

/// Throws, naming the file, if it cannot be read.
std::string read_file(const std::string& path);

/// Normalizes text to UTF-8 with plain newlines and spaces, and no byte order mark. Throws, naming
/// `source`, if the bytes are not text.
std::string plain_text(std::string text, const std::string& source);

inline std::string read_text(const std::string& path) {
  return plain_text(read_file(path), path);
}

}  // namespace roundel::launcher
