#include "launcher/job/job_files.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "launcher/common/processes.h"

namespace roundel::launcher {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kSummary = "summary.json";

double seconds(Duration time) {
  return std::chrono::duration<double>(std::chrono::round<std::chrono::milliseconds>(time)).count();
}

Json to_json(const Summary& summary) {
  Json ranks = Json::array();
  for (const auto& [host, status, time] : summary.ranks) {
    ranks.push_back(
        {{"rank", ranks.size()},
         {"host", host},
         {"exit_status", status && WIFEXITED(*status) ? Json(WEXITSTATUS(*status)) : Json()},
         {"signal", status && WIFSIGNALED(*status) ? Json(signal_name(WTERMSIG(*status))) : Json()},
         {"seconds", status ? Json(seconds(time)) : Json()}});
  }
  Json failures = Json::array();
  for (const auto& [cause, worker, rank, steps, time] : summary.failures) {
    failures.push_back({{"cause", cause},
                        {"worker", worker},
                        {"rank", rank},
                        {"steps_redone", steps ? Json(*steps) : Json()},
                        {"seconds_lost", time ? Json(seconds(*time)) : Json()}});
  }
  const std::optional<Cause>& cause = summary.cause;
  return {{"format", 1},
          {"exit_status", summary.exit_status},
          {"first_cause", cause ? Json(cause->message) : Json()},
          {"failed_rank", cause && cause->rank ? Json(*cause->rank) : Json()},
          {"planes", summary.transports},
          {"seconds", seconds(summary.time)},
          {"ranks", ranks},
          {"epochs", summary.epochs},
          {"members", summary.members},
          {"failures", failures}};
}

}  // namespace

JobFiles::JobFiles(const Options& options)
    : logs_(options.output_folder), task_(options.task_folder) {
  if (logs_.empty()) return;
  const Rank size = options.elastic ? options.elastic->initial_slots
                                    : static_cast<Rank>(host_of_each_rank(options.hosts).size());
  digits_ = to_text(size - 1).size();
  std::error_code ignored;
  std::filesystem::remove(logs_ / kSummary, ignored);
  open_logs(size - 1);
  if (!failures_.empty()) throw invalid_argument("--output-filename: ", failures_.front());
}

void JobFiles::open_logs(WorkerId last) {
  for (; !logs_.empty() && opened_ <= last; ++opened_) {
    for (const Stream stream : {Stream::output, Stream::errors}) {
      std::error_code ignored;
      std::filesystem::create_directories(path_of(opened_, stream).parent_path(), ignored);
      write(path_of(opened_, stream), O_TRUNC, "");
    }
  }
}

void JobFiles::append(Rank rank, Stream stream, std::string_view bytes) {
  const std::filesystem::path path = bytes.empty() ? "" : path_of(rank, stream);
  if (!path.empty()) write(path, O_APPEND, bytes);
}

void JobFiles::summarize(const Summary& summary) {
  const std::string text = to_json(summary).dump(2, ' ', false, Json::error_handler_t::replace);
  for (const std::filesystem::path& folder : {logs_, task_}) {
    if (!folder.empty()) write(folder / kSummary, O_TRUNC, text + "\n");
  }
}

std::filesystem::path JobFiles::path_of(Rank rank, Stream stream) const {
  const std::string number = to_text(rank);
  if (stream == Stream::result) return task_.empty() ? "" : task_ / ("result." + number);
  if (logs_.empty()) return {};
  const std::string zeros(digits_ - std::min(digits_, number.size()), '0');
  return logs_ / concat("rank.", zeros, number) / (stream == Stream::output ? "stdout" : "stderr");
}

void JobFiles::write(const std::filesystem::path& path, int mode, std::string_view bytes) {
  const File file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | mode, 0666));
  if (file && write_all(file.get(), bytes)) return;
  const Error error = errno_error(concat("write ", path.string()));
  if (failed_.insert(path).second) failures_.emplace_back(error.what());
}

}  // namespace roundel::launcher
