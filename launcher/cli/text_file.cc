#include "launcher/cli/text_file.h"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/file.h"

namespace roundel::launcher {
namespace {

std::string from_utf16(std::string bytes, const std::string& path) {
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) != -1) {
    ::iconv(converter, &in, &in_left, &out, &out_left);
    ::iconv_close(converter);
  }
  if (in_left != 0) throw invalid_argument(path, " cannot be read as UTF-16. Save it as UTF-8");
  return text.substr(0, text.size() - out_left);
}

}  // namespace

std::string read_file(const std::string& path, std::optional<std::size_t> max_mebibytes) {
  const File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string bytes;
  std::array<char, 65'536> block{};
  ssize_t size = -1;
  while (file && (size = ::read(file.get(), block.data(), block.size())) > 0) {
    bytes.append(block.data(), static_cast<std::size_t>(size));
    if (max_mebibytes && bytes.size() > *max_mebibytes << 20) {
      throw invalid_argument(path, " is longer than the limit of ", *max_mebibytes, " MiB");
    }
  }
  if (size < 0) throw invalid_argument(errno_error("read " + path).what());
  return bytes;
}

std::string plain_text(std::string text, const std::string& source) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = from_utf16(text, source);
  if (text.find('\0') != std::string::npos) {
    throw invalid_argument(source, " is not text. Save it as UTF-8");
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  text = replaced(replaced(text, kByteOrderMark, ""), kNoBreakSpace, " ");
  return replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
}

}  // namespace roundel::launcher
