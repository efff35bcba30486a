#include "launcher/job/output.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "base/file.h"
#include "base/text.h"
#include "net/socket.h"

namespace roundel::launcher {
namespace {

/// A writable pipe takes this many bytes without blocking. The streams are shared with other
/// processes, so they must not be made nonblocking.
constexpr std::size_t kChunkBytes = PIPE_BUF;
constexpr std::size_t kMaxChunks = 256;
/// A longer line is split, so that a rank cannot fill the launcher's memory.
constexpr std::size_t kMaxLineBytes = std::size_t{16} << 20;
constexpr std::size_t kMaxLastLineBytes = 500;
/// The report's other lines are indented.
constexpr std::string_view kReportHeading = "Roundel's report: ";
constexpr std::string_view kEraseRestOfLine = "\x1b[K";

constexpr const char* kTimeFormat = "%a %b %e %H:%M:%S %Y";

}  // namespace

void OutputQueue::write(int descriptor, std::string_view text) {
  while (!text.empty()) {
    if (chunks_.empty() || chunks_.back().descriptor != descriptor ||
        chunks_.back().bytes.size() + std::min(text.size(), kChunkBytes) > kChunkBytes) {
      chunks_.push_back({.descriptor = descriptor});
    }
    const std::string_view part = text.substr(0, kChunkBytes);
    chunks_.back().bytes += part;
    text.remove_prefix(part.size());
  }
}

void OutputQueue::flush() {
  for (; !chunks_.empty(); chunks_.pop_front()) {
    const int descriptor = chunks_.front().descriptor;
    if (!net::is_ready(descriptor, POLLOUT)) {
      net::WatchedFile& writability = writability_[descriptor];
      if (!writability) writability = {loop_, net::writability_of(descriptor)};
      return writability.watch_readable();
    }
    if (!write_all(descriptor, chunks_.front().bytes)) broken_ = true;
  }
}

bool OutputQueue::is_full() const {
  return chunks_.size() > kMaxChunks;
}

OutputStream::OutputStream(OutputQueue& queue, int descriptor)
    : queue_(queue), descriptor_(descriptor), is_terminal_(::isatty(descriptor) != 0) {}

void OutputStream::write_line(std::string_view tag, std::string_view text, bool transient) {
  const bool redraws = is_terminal_ && transient;
  queue_.write(descriptor_,
               concat(is_terminal_ ? kEraseRestOfLine : "", tag, text, redraws ? "\r" : "\n"));
}

void OutputStream::keep_line() {
  if (is_terminal_) queue_.write(descriptor_, "\n");
}

std::string LineTagger::feed(std::string_view bytes) {
  std::string written;
  for (std::size_t end = 0; (end = bytes.find_first_of("\r\n")) != std::string_view::npos;) {
    line_ += bytes.substr(0, end);
    const bool transient = bytes[end] == '\r';
    if (!line_.empty() || (!transient && !after_transient_)) {
      written += end_line(transient);
    } else if (!transient) {
      stream_->keep_line();
      after_transient_ = false;
    }
    bytes.remove_prefix(end + 1);
  }
  line_ += bytes;
  if (line_.size() >= kMaxLineBytes) written += end_line(/*transient=*/false);
  return written;
}

std::string LineTagger::finish() {
  return !line_.empty() || after_transient_ ? feed("\n") : "";
}

std::string LineTagger::end_line(bool transient) {
  const std::string tag =
      has_timestamps_ ? local_time(std::chrono::system_clock::now(), kTimeFormat) + tag_ : tag_;
  stream_->write_line(tag, line_, transient);
  if (line_.find_first_not_of(" \t") == 0 && !line_.starts_with(kReportHeading)) {
    last_line_ = line_.substr(0, kMaxLastLineBytes);
  }
  after_transient_ = transient;
  return concat(tag, std::exchange(line_, ""), "\n");
}

}  // namespace roundel::launcher
