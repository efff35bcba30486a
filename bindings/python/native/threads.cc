#include "bindings/python/native/threads.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <sstream>
#include <thread>

#include "bindings/common/interrupt.h"

namespace roundel::python {
namespace {

/// A thread that runs Python code gives the GIL up within 5 ms. The rest is for a busy machine.
constexpr std::chrono::milliseconds kTimeToGetGil(200);
constexpr std::size_t kDumpBytes = std::size_t{64} << 10;
constexpr std::size_t kChildStackBytes = std::size_t{256} << 10;

/// Only identifies the handler to `faulthandler`. The signal is never sent.
int dump_signal() {
  return SIGRTMAX - 7;
}

std::vector<std::int32_t> to_ids(PyObject* tuple) {
  std::vector<std::int32_t> ids;
  for (Py_ssize_t i = 0; i < length(tuple); ++i) ids.push_back(to_int32(item(tuple, i), "an id"));
  return ids;
}

/// `faulthandler` names each thread by its address, which would keep equal stacks from merging.
std::string without_addresses(const std::string& dump) {
  std::string text;
  std::istringstream lines(dump);
  for (std::string line; std::getline(lines, line);) {
    if (line.empty()) continue;
    text += line.starts_with(' ') ? line + '\n' : "Thread, innermost call first:\n";
  }
  return text;
}

}  // namespace

void ThreadDescriber::prepare() {
  if (describe_) return;
  const Ref threads = own(PyImport_ImportModule("roundel._threads"));
  dump_file_ = ::memfd_create("roundel-stacks", MFD_CLOEXEC);
  if (dump_file_ < 0) own(PyErr_SetFromErrno(PyExc_OSError));

  // Keep the handler, and give the signal back to the program.
  struct sigaction program_action{};
  struct sigaction dump_action{};
  ::sigaction(dump_signal(), nullptr, &program_action);
  own(PyObject_CallMethod(threads.get(), "register_dump", "ii", dump_signal(), dump_file_));
  ::sigaction(dump_signal(), &program_action, &dump_action);
  dump_ = dump_action.sa_handler;
  describe_ = own(PyObject_GetAttrString(threads.get(), "describe"));
}

roundel_threads ThreadDescriber::describe() {
  if (Py_IsInitialized() == 0) return {};
  // An answer that has come since an earlier call gave up is out of date.
  if (!pending_.valid() ||
      pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    std::packaged_task<Description()> task([this] { return call_python(); });
    pending_ = task.get_future();
    std::thread(std::move(task)).detach();
  }
  if (pending_.wait_for(kTimeToGetGil) == std::future_status::ready) {
    latest_ = pending_.get();
  } else {
    latest_ = {.stacks = "A thread holds the GIL.\n" + dump_without_gil(), .is_active = true};
  }
  return {.stacks = latest_.stacks.c_str(),
          .program = latest_.program.data(),
          .program_count = latest_.program.size(),
          .background = latest_.background.data(),
          .background_count = latest_.background.size(),
          .is_active = latest_.is_active ? 1 : 0};
}

ThreadDescriber::Description ThreadDescriber::call_python() const {
  const GilLock gil;
  try {
    const Ref fields = own(call_without_arguments(describe_.get()));
    return {.stacks = PyBytes_AsString(item(fields.get(), 0)),
            .program = to_ids(item(fields.get(), 1)),
            .background = to_ids(item(fields.get(), 2)),
            .is_active = item(fields.get(), 3) == Py_True};
  } catch (const PythonError&) {
    PyErr_WriteUnraisable(describe_.get());
    return {};
  }
}

/// The stacks may change while they are read, and the handler may then follow a bad pointer. So it
/// runs in a child process that shares this one's memory, where a crash only shortens the dump.
std::string ThreadDescriber::dump_without_gil() {
  const auto dump_in_child = [](void* self) {
    for (const int fault : {SIGSEGV, SIGBUS}) (void)std::signal(fault, ::_exit);
    static_cast<ThreadDescriber*>(self)->dump_(dump_signal());
    return 0;
  };
  std::vector<std::byte> stack(kChildStackBytes);
  ::lseek(dump_file_, 0, SEEK_SET);
  // The child sends no SIGCHLD, so the program does not notice it.
  const pid_t child = ::clone(dump_in_child, stack.data() + stack.size(),
                              CLONE_VM | CLONE_VFORK | CLONE_FILES, this);
  if (child > 0) ::waitpid(child, nullptr, static_cast<int>(__WCLONE));

  const auto written = static_cast<std::size_t>(::lseek(dump_file_, 0, SEEK_CUR));
  std::string dump(std::min(written, kDumpBytes), '\0');
  return ::pread(dump_file_, dump.data(), dump.size(), 0) < 0 ? "" : without_addresses(dump);
}

}  // namespace roundel::python
