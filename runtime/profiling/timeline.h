#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/file.h"
#include "runtime/profiling/events.h"

namespace roundel::profiling {

/// Writes a Chrome trace in Horovod's layout, with a "process" for each tensor. The file is valid
/// JSON after every `flush`. Not thread-safe.
class Timeline {
 public:
  explicit Timeline(std::string path);

  void add(const Negotiated& negotiated);
  void add(const Transferred& transferred);
  /// Throws if the write fails, after restoring the file's previous contents.
  void flush();

 private:
  struct Track {
    std::size_t number = 0;
    /// The end of the last span in each row. Unnamed operations can overlap, so they need several
    /// rows.
    std::vector<Clock::time_point> rows;
  };

  /// Clamps a span to the start of the timeline, and gives it a nonzero length.
  [[nodiscard]] std::pair<Clock::time_point, Clock::time_point> span_of(
      Clock::time_point start, Clock::time_point end) const;
  /// Finds a row that is free for this span, and returns its `pid` and `tid` fields.
  std::string place(const Descriptor& operation, Clock::time_point start, Clock::time_point end);
  void append(const std::string& place, std::string_view phase, Clock::time_point time,
              std::string_view fields);

  std::string path_;
  File file_;
  Clock::time_point start_ = Clock::now();
  std::unordered_map<std::string, Track> tracks_;
  std::string pending_;
  /// The size of the file without its closing bracket.
  std::size_t written_ = 0;
};

}  // namespace roundel::profiling
