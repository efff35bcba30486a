#pragma once

#include <charconv>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

inline std::string to_text(std::string_view text) {
  return std::string(text);
}

template <std::integral Integer>
std::string to_text(Integer value) {
  return std::to_string(value);
}

/// The shortest text that reads back as the same number.
std::string to_text(double value);

/// Formats as "1.5 s", rounded to the millisecond.
std::string to_text(std::chrono::nanoseconds duration);

/// Formats a time in the local time zone, as strftime does.
std::string local_time(std::chrono::system_clock::time_point time, const char* format);

/// Joins the `to_text` of each part.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  ((text += to_text(parts)), ...);
  return text;
}

template <typename Range>
std::string join(const Range& items, std::string_view separator) {
  std::string text;
  std::string_view pending;
  for (const auto& item : items) {
    text += concat(pending, item);
    pending = separator;
  }
  return text;
}

/// Formats as "[256, 784]".
template <typename Range>
std::string bracketed(const Range& items) {
  return concat("[", join(items, ", "), "]");
}

/// Formats as "a, b, c", or for a long list as "a, b, c and 12 more".
std::string first_few(std::span<const std::string> items);

std::string lower_case(std::string_view text);
std::string replaced(std::string_view text, std::string_view what, std::string_view by);

enum class Newlines : bool { escape, keep };
/// Writes control characters as \xNN, so that a user's text can neither start a line nor control
/// the terminal.
std::string escape_controls(std::string_view text, Newlines newlines = Newlines::escape);

/// Removes white space from both ends.
std::string_view trimmed(std::string_view text);
/// Splits at each separator, trims the parts, and drops the empty ones.
std::vector<std::string> split(std::string_view text, char separator);

/// Returns nothing unless the whole of `text`, once trimmed, is a number of this type.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = trimmed(text);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace roundel
