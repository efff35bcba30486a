#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/ids.h"
#include "base/time.h"
#include "ops/transport/mpi/plugin.h"
#include "ops/transport/staging.h"

namespace roundel::mpi {

/// The process's MPI library. MPI can be initialized only once, so this object is never destroyed.
///
/// A dedicated thread makes the blocking calls, because MPI has no timeouts and must be initialized
/// and finalized by the same thread. One thread at a time may call the methods, which wait for the
/// dedicated thread and throw if MPI fails or `on_wait` throws. If the application has initialized
/// MPI for the calling thread only, that thread makes the calls, and they have no timeout.
class Library : NonMovable {
 public:
  /// Loads the plugin against the Open MPI that launched this process. If either is missing, throws
  /// an error that says what to install.
  explicit Library(const Environment& environment);
  ~Library() = delete;

  /// Whether this installation has the plugin.
  static bool is_built();
  /// Whether the process has loaded Open MPI, for Roundel or for the application.
  static bool is_loaded();

  /// Initializes MPI unless it is already initialized.
  Plugin::World start(const WaitCallback& on_wait);
  /// Makes later calls use a communicator of these MPI_COMM_WORLD ranks, in this order.
  void use_communicator(const std::vector<Rank>& members, const WaitCallback& on_wait);
  /// Returns the first member's `text`.
  std::string broadcast(std::string text, const WaitCallback& on_wait);

  [[nodiscard]] Plugin& plugin() const { return *plugin_; }
  /// Keeps a buffer alive until the process exits, because MPI may still access it.
  void leak(StagingBuffer buffer) { leaked_.push_back(std::move(buffer)); }

  /// Finalizes MPI if Roundel initialized it. MPI_Finalize waits for all ranks: all must be alive.
  void stop(const WaitCallback& on_wait);

 private:
  /// `call` keeps running if `on_wait` throws, so it must own everything that it uses.
  template <typename Call>
  auto run(Call call, const WaitCallback& on_wait);
  void run_tasks();

  Plugin* plugin_;
  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<std::function<void()>> tasks_;
  std::vector<StagingBuffer> leaked_;
};

/// Takes the result of a plugin function, and throws if it is an error message.
void check(const char* cause);

}  // namespace roundel::mpi
