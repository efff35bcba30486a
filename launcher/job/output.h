#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <string>
#include <string_view>

#include "net/event_loop.h"

namespace roundel::launcher {

/// What is yet to be written to the launcher's own streams. It never blocks, so that a reader that
/// has stopped reading cannot keep the job from being ended.
///
/// Both streams share one queue, since they are often the same pipe.
class Outlet {
 public:
  explicit Outlet(net::EventLoop& loop) : loop_(loop) {}

  void write(int descriptor, std::string_view text);
  /// Writes as much as is sure not to block.
  void flush();

  [[nodiscard]] bool is_empty() const { return chunks_.empty(); }
  /// Whether to leave further output with the ranks, which slows them down.
  [[nodiscard]] bool is_full() const;
  /// Whether a reader has gone.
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
class Sink {
 public:
  Sink(Outlet& outlet, int descriptor);

  /// On a terminal, a `transient` line is drawn over by the next, as a progress bar expects.
  void write_line(std::string_view tag, std::string_view text, bool transient);
  /// Keeps the transient line that was written last.
  void keep_line();

 private:
  Outlet& outlet_;
  int descriptor_;
  bool is_terminal_;
};

/// Cuts what one rank writes to one stream into lines, so that ranks never mix within a line.
class LineTagger {
 public:
  /// `stamps` puts the time in front of the tag.
  LineTagger(Sink& sink, std::string tag, bool stamps)
      : sink_(&sink), tag_(std::move(tag)), stamps_(stamps) {}

  /// Both return the lines that they have written, as a file should have them.
  std::string feed(std::string_view bytes);
  /// Ends the last line, if the rank has not.
  std::string finish();

  /// The last line that was not blank, cut short.
  [[nodiscard]] const std::string& last_line() const { return last_line_; }

 private:
  std::string end_line(bool transient);

  Sink* sink_;
  std::string tag_;
  bool stamps_;
  std::string line_;
  std::string last_line_;
  /// Whether the last line ended in a carriage return, which a newline may yet make permanent.
  bool after_transient_ = false;
};

}  // namespace roundel::launcher
