#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>

#include "net/event_loop.h"

namespace roundel::launcher {

/// Queues output for stdout and stderr, in one queue because they are often the same pipe. It never
/// blocks, so a stalled reader cannot keep the launcher from ending the job.
class OutputQueue {
 public:
  explicit OutputQueue(net::EventLoop& loop) : loop_(loop) {}

  void write(int descriptor, std::string_view text);
  /// Writes as much as is sure not to block.
  void flush();

  [[nodiscard]] bool is_empty() const { return chunks_.empty(); }
  /// Whether the agents should stop reading the ranks' output.
  [[nodiscard]] bool is_full() const;
  /// Whether a write has failed, as it does when the reader has closed the stream.
  [[nodiscard]] bool is_broken() const { return broken_; }

 private:
  struct Chunk {
    int descriptor;
    std::string bytes;
  };

  net::EventLoop& loop_;
  /// For each stream that has ever been full, the result of `net::writability_of`.
  std::map<int, net::WatchedFile> writability_;
  std::deque<Chunk> chunks_;
  bool broken_ = false;
};

/// One of the launcher's two output streams.
class OutputStream {
 public:
  OutputStream(OutputQueue& queue, int descriptor);

  /// On a terminal, the next line overwrites a `transient` line, as a progress bar expects.
  void write_line(std::string_view tag, std::string_view text, bool transient);
  /// Makes the last transient line permanent.
  void keep_line();

 private:
  OutputQueue& queue_;
  int descriptor_;
  bool is_terminal_;
};

/// Splits one stream of one rank into tagged lines, so that ranks never mix within a line.
class LineTagger {
 public:
  /// A timestamp goes in front of the tag.
  LineTagger(OutputStream& stream, std::string tag, bool has_timestamps)
      : stream_(&stream), tag_(std::move(tag)), has_timestamps_(has_timestamps) {}

  /// Both return the lines that they wrote, formatted for a log file.
  std::string feed(std::string_view bytes);
  /// Writes the last line if it had no newline.
  std::string finish();

  /// The start of the last line that may give the cause of a failure. That excludes the report, and
  /// indented lines such as the stacks below an error.
  [[nodiscard]] const std::string& last_line() const { return last_line_; }

 private:
  std::string end_line(bool transient);

  OutputStream* stream_;
  std::string tag_;
  bool has_timestamps_;
  std::string line_;
  std::string last_line_;
  /// Whether the last line ended in a carriage return, which a newline may yet make permanent.
  bool after_transient_ = false;
};

}  // namespace roundel::launcher
