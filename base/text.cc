#include "base/text.h"

#include <algorithm>
#include <array>

namespace roundel {

std::string to_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string to_text(std::chrono::nanoseconds duration) {
  const auto rounded = std::chrono::round<std::chrono::milliseconds>(duration);
  return concat(std::chrono::duration<double>(rounded).count(), " s");
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string replaced(std::string_view text, std::string_view what, std::string_view by) {
  std::string result;
  for (std::size_t place = 0; (place = text.find(what)) != std::string_view::npos;) {
    result.append(text.substr(0, place)).append(by);
    text.remove_prefix(place + what.size());
  }
  return result.append(text);
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    const std::string_view part = trimmed(text.substr(start, end - start));
    if (!part.empty()) parts.emplace_back(part);
  }
  return parts;
}

}  // namespace roundel
