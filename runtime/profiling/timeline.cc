#include "runtime/profiling/timeline.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace roundel::profiling {
namespace {

constexpr std::string_view kClosing = "\n]\n";

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::int64_t microseconds(Duration duration) {
  return std::chrono::floor<std::chrono::microseconds>(duration).count();
}

std::string activity(const Descriptor& operation) {
  const bool is_adasum = reduces(operation.kind) && operation.reduction.op == ReduceOp::adasum;
  std::string name = is_adasum ? "adasum" : to_text(operation.kind);
  for (char& letter : name) letter = letter < 'a' ? '_' : static_cast<char>(letter - 'a' + 'A');
  return name;
}

/// Tools for Horovod's timelines find the operation in the name's prefix. Horovod also numbers the
/// unnamed operations, which would make a track for each call.
std::string track_name(const Descriptor& operation) {
  if (operation.kind == Kind::send_recv) return operation.label();
  return concat(operation.kind, ".", operation.name.empty() ? "noname" : operation.name);
}

std::string tensor_fields(const Descriptor& operation) {
  if (operation.tensors.empty()) return {};
  const TensorType& first = operation.tensors.front();
  return concat(R"(,"args":{"dtype":")", first.dtype, R"(","shape":")", bracketed(first.shape),
                R"(","tensors":)", operation.tensors.size(), "}");
}

bool write_at(const File& file, std::size_t offset, std::string_view text) {
  return ::lseek(file.get(), static_cast<off_t>(offset), SEEK_SET) >= 0 &&
         write_all(file.get(), text);
}

}  // namespace

Timeline::Timeline(std::string path)
    : path_(std::move(path)),
      file_(File::checked(::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666),
                          concat("open the timeline ", path_))) {
  pending_ = concat("[\n", R"({"ph":"M","pid":0,"name":"process_name","args":{"name":"Roundel",)",
                    R"("start_time_since_epoch_in_micros":)",
                    microseconds(std::chrono::system_clock::now().time_since_epoch()), "}}");
  flush();
}

void Timeline::add(const Negotiated& negotiated) {
  std::vector<Arrival> arrivals = negotiated.arrivals;
  std::ranges::sort(arrivals, {}, &Arrival::time);
  const auto [start, end] = span_of(arrivals.front().time, arrivals.back().time);
  const std::string row = place(*negotiated.operation, start, end);
  append(row, "B", start, concat(R"(,"name":"NEGOTIATE_)", activity(*negotiated.operation), "\""));
  for (const auto& [rank, time] : arrivals) {
    append(row, "X", time, concat(R"(,"dur":0,"name":")", rank, "\""));
  }
  append(row, "E", end, {});
}

void Timeline::add(const Transferred& transferred) {
  const auto [start, end] = span_of(transferred.start, transferred.end);
  for (const SharedDescriptor& operation : transferred.operations) {
    const std::string row = place(*operation, start, end);
    append(row, "B", start, concat(R"(,"name":")", activity(*operation), "\""));
    append(row, "E", end, tensor_fields(*operation));
  }
}

void Timeline::flush() {
  if (pending_.empty()) return;
  const std::string text = concat(std::exchange(pending_, {}), kClosing);
  if (write_at(file_, written_, text)) {
    written_ += text.size() - kClosing.size();
    return;
  }
  const Error error = errno_error(concat("write the timeline ", path_));
  if (::ftruncate(file_.get(), static_cast<off_t>(written_)) == 0 && written_ != 0) {
    write_at(file_, written_, kClosing);
  }
  throw Error(error);
}

std::pair<Clock::time_point, Clock::time_point> Timeline::span_of(Clock::time_point start,
                                                                  Clock::time_point end) const {
  start = std::max(start, start_);
  // Perfetto leaves a span open that ends when it begins.
  return {start, std::max(end, start + std::chrono::nanoseconds(2))};
}

std::string Timeline::place(const Descriptor& operation, Clock::time_point start,
                            Clock::time_point end) {
  const auto [entry, is_new] = tracks_.try_emplace(track_name(operation));
  Track& track = entry->second;
  if (is_new) {
    track.number = tracks_.size();
    const std::string head = concat(",\n", R"({"ph":"M","pid":)", track.number, R"(,"name":)");
    pending_ += concat(head, R"("process_name","args":{"name":)", json_string(entry->first), "}}");
    pending_ += concat(head, R"("process_sort_index","args":{"sort_index":)", track.number, "}}");
  }
  auto row =
      std::ranges::find_if(track.rows, [=](Clock::time_point busy) { return busy <= start; });
  if (row == track.rows.end()) row = track.rows.emplace(row);
  *row = end;
  return concat(R"("pid":)", track.number, R"(,"tid":)", row - track.rows.begin());
}

void Timeline::append(const std::string& place, std::string_view phase, Clock::time_point time,
                      std::string_view fields) {
  const std::int64_t nanoseconds = std::max(Duration(time - start_), Duration()).count();
  const std::string since_start =
      concat(nanoseconds / 1000, ".", to_text(1000 + nanoseconds % 1000).substr(1));
  pending_ += concat(",\n{", place, R"(,"ph":")", phase, R"(","ts":)", since_start, fields, "}");
}

}  // namespace roundel::profiling
