#include "base/thread_activity.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/text.h"

namespace roundel {
namespace {

/// The majority of these decides, because even a thread that waits wakes now and then.
constexpr int kSamples = 5;
constexpr std::chrono::milliseconds kSamplePeriod(3);

/// In these system calls, the helper threads of libraries such as CUDA and MPI spend their lives.
constexpr auto kPolls = std::to_array<long>({
#ifdef SYS_poll
    SYS_poll, SYS_select, SYS_epoll_wait,
#endif
    SYS_ppoll, SYS_pselect6, SYS_epoll_pwait, SYS_accept, SYS_accept4, SYS_rt_sigtimedwait});

/// Returns the first words of a file, padded with empty ones.
std::array<std::string, 5> words_of(const std::filesystem::path& path) {
  std::array<std::string, 5> words;
  std::ifstream file(path);
  for (std::string& word : words) file >> word;
  return words;
}

bool is_active(const std::filesystem::path& task, const ThreadDescription& description) {
  const int id = parse_number<int>(task.filename().native()).value_or(0);
  if (std::ranges::count(description.background, id) != 0) return false;
  if (words_of(task / "comm").front().starts_with("roundel-")) return false;

  // The file has the number and arguments of the call in which the thread is blocked, or "running".
  const auto [word, address, operation, value, futex_timeout] = words_of(task / "syscall");
  const std::optional<long> call = parse_number<long>(word);
  const bool is_program = std::ranges::count(description.program, id) != 0;
  // Frameworks make the main thread wait in slices, so that it can handle signals.
  if (call == SYS_futex) return is_program && futex_timeout != "0x0" && id != ::getpid();
  if (is_program) return true;
  // Libraries also have threads that sleep in a loop. Only a binding can tell those from a
  // program's.
  const bool sleeps = call == SYS_nanosleep || call == SYS_clock_nanosleep;
  if (sleeps && !description.program.empty()) return false;
  return !word.empty() && std::ranges::count(kPolls, call) == 0;
}

bool sample(const ThreadDescription& description) {
  return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/task"),
                             [&](const auto& task) { return is_active(task, description); });
}

}  // namespace

bool has_active_thread(const ThreadDescription& description) {
  if (description.is_active) return true;
  int active = 0;
  for (int taken = 0; std::max(active, taken - active) <= kSamples / 2; ++taken) {
    std::this_thread::sleep_for(kSamplePeriod);
    active += sample(description) ? 1 : 0;
  }
  return active > kSamples / 2;
}

}  // namespace roundel
