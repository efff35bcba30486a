#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/file.h"
#include "runtime/profiling/events.h"

namespace roundel::profiling {

/// Writes a Chrome trace in Horovod's layout, which has a "process" for each tensor. The file is
/// whole JSON after every `flush`. Not thread-safe.
class Timeline {
 public:
  explicit Timeline(std::string path);

  void add(const Negotiated& negotiated);
  void add(const Transferred& transferred);
  /// Throws if the file does not take it, and leaves that as it was.
  void flush();

 private:
  struct Track {
    std::size_t number = 0;
    /// When the last span in each row ends. Unnamed operations overlap, and spans in a row may not.
    std::vector<Clock::time_point> rows;
  };

  /// Within the timeline, and never of no length.
  [[nodiscard]] std::pair<Clock::time_point, Clock::time_point> span_of(
      Clock::time_point start, Clock::time_point end) const;
  /// The fields that put an event into a row which is free for that span.
  std::string place(const Descriptor& operation, Clock::time_point start, Clock::time_point end);
  void append(const std::string& place, std::string_view phase, Clock::time_point time,
              std::string_view fields);

  std::string path_;
  File file_;
  Clock::time_point start_ = Clock::now();
  std::unordered_map<std::string, Track> tracks_;
  std::string pending_;
  /// Without the closing bracket.
  std::size_t written_ = 0;
};

}  // namespace roundel::profiling
