#include "base/text.h"

#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <ctime>
#include <utility>

namespace roundel {

std::string to_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string to_text(std::chrono::nanoseconds duration) {
  const auto rounded = std::chrono::round<std::chrono::milliseconds>(duration);
  return concat(std::chrono::duration<double>(rounded).count(), " s");
}

std::string local_time(std::chrono::system_clock::time_point time, const char* format) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm local{};
  std::array<char, 64> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), format, ::localtime_r(&seconds, &local))};
}

std::string first_few(std::span<const std::string> items) {
  constexpr std::size_t kShown = 8;
  if (items.size() <= kShown) return join(items, ", ");
  return concat(join(items.first(kShown), ", "), " and ", items.size() - kShown, " more");
}

std::string lower_case(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

std::string replaced(std::string_view text, std::string_view what, std::string_view by) {
  return boost::replace_all_copy(std::string(text), what, by);
}

std::string escape_controls(std::string_view text, Newlines newlines) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string escaped;
  unsigned char previous = 0;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    // UTF-8 encodes the controls U+0080 to U+009F as 0xC2 and that byte.
    const bool is_high_control =
        std::exchange(previous, byte) == 0xC2 && byte >= 0x80 && byte < 0xA0;
    if (is_high_control) escaped.pop_back();
    const bool is_kept = letter == '\n' && newlines == Newlines::keep;
    if (is_high_control || byte == 0x7F || (byte < 0x20 && !is_kept)) {
      escaped += {'\\', 'x', kDigits[byte / 16U], kDigits[byte % 16U]};
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

std::string_view trimmed(std::string_view text) {
  return boost::trim_copy_if(text, boost::is_any_of(" \t\r\n"));
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  boost::split(parts, text, [=](char letter) { return letter == separator; });
  for (std::string& part : parts) part = std::string(trimmed(part));
  std::erase(parts, "");
  return parts;
}

}  // namespace roundel
