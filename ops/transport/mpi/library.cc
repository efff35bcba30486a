#include "ops/transport/mpi/library.h"

#include <dlfcn.h>

#include <future>
#include <memory>

#include "base/error.h"
#include "base/thread.h"
#include "ops/plugins.h"

namespace roundel::mpi {
namespace {

constexpr const char* kPluginFile = "libroundel_mpi.so";
constexpr const char* kOpenMpi = "libmpi.so.40";
constexpr const char* kAdvice = ". Run `sudo apt-get install openmpi-bin`";

/// Makes Open MPI's symbols global, which is where the plugin finds them.
void load_open_mpi(const Environment& environment) {
  constexpr int kMode = RTLD_NOW | RTLD_GLOBAL;
  // Open MPI 5 exports its library folder. A library that the application has loaded comes first.
  const auto folder = environment.find("OMPI_LIBDIR_LOC");
  if (folder && !Library::is_loaded()) {
    ::dlopen(concat(folder->value, "/", kOpenMpi).c_str(), kMode);
  }
  if (::dlopen(kOpenMpi, kMode) == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    throw Error(ErrorCode::system, concat("cannot load Open MPI: ", ::dlerror(), kAdvice));
  }
}

Plugin* open_plugin(const Environment& environment) {
  if (!Library::is_built()) {
    throw Error(ErrorCode::system,
                "this Roundel was built without MPI. Run `sudo apt-get install libopenmpi-dev "
                "openmpi-bin`, then install Roundel again");
  }
  load_open_mpi(environment);
  return load_plugin<Plugin>(kPluginFile, kOpenPlugin, "Open MPI", kAdvice);
}

}  // namespace

void check(const char* cause) {
  if (cause != nullptr) throw Error(ErrorCode::system, concat("MPI failed: ", cause));
}

Library::Library(const Environment& environment) : plugin_(open_plugin(environment)) {
  start_thread("roundel-mpi", [this] { run_tasks(); }).detach();
}

bool Library::is_built() {
  return has_plugin(kPluginFile);
}

bool Library::is_loaded() {
  return ::dlopen(kOpenMpi, RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

template <typename Call>
auto Library::run(Call call, const WaitCallback& on_wait) {
  if (plugin_->allowed_callers() == Plugin::Callers::this_thread) return call();
  auto task = std::make_shared<std::packaged_task<decltype(call())()>>(std::move(call));
  auto result = task->get_future();
  {
    const std::scoped_lock lock(mutex_);
    tasks_.emplace_back([task] { (*task)(); });
  }
  has_task_.notify_one();
  while (result.wait_for(kWaitPeriod) != std::future_status::ready) on_wait();
  return result.get();
}

Plugin::World Library::start(const WaitCallback& on_wait) {
  const auto call = [this] {
    Plugin::World world;
    check(plugin_->start(world));
    return world;
  };
  return run(call, on_wait);
}

void Library::use_communicator(const std::vector<Rank>& members, const WaitCallback& on_wait) {
  run(
      [this, members] {
        check(plugin_->use_communicator(members.data(), static_cast<int>(members.size())));
      },
      on_wait);
}

std::string Library::broadcast(std::string text, const WaitCallback& on_wait) {
  const auto call = [this, text = std::move(text)] {
    auto size = static_cast<int>(text.size());
    check(plugin_->broadcast(&size, sizeof(size)));
    std::string shared = text;
    shared.resize(static_cast<std::size_t>(size));
    check(plugin_->broadcast(shared.data(), size));
    return shared;
  };
  return run(call, on_wait);
}

void Library::stop(const WaitCallback& on_wait) {
  run([this] { plugin_->stop(); }, on_wait);
}

void Library::run_tasks() {
  while (true) {
    std::unique_lock lock(mutex_);
    has_task_.wait(lock, [this] { return !tasks_.empty(); });
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace roundel::mpi
