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

namespace roundel::mpi {

/// MPI in this process. MPI starts only once, so this outlives every engine and is never destroyed.
///
/// A thread of its own makes the calls that block, since MPI can bound none of them, and wants one
/// thread to start and stop it. The functions that wait for it throw if MPI fails or `on_wait`
/// does.
class Library : NonMovable {
 public:
  /// Opens the plugin that lies beside the runtime, on the Open MPI that has started this process.
  /// Throws, saying what to install, if either is missing.
  explicit Library(const Environment& environment);
  ~Library() = delete;

  /// Whether this installation has the plugin.
  static bool is_built();

  /// Initialises MPI, unless that has been done.
  Plugin::World start(const WaitCallback& on_wait);
  /// Makes these ranks of MPI's world, in this order, the ones that all later calls are among.
  void join(const std::vector<Rank>& members, const WaitCallback& on_wait);
  /// Returns the first member's `text`.
  std::string broadcast(std::string text, const WaitCallback& on_wait);

  [[nodiscard]] Plugin& plugin() const { return *plugin_; }
  /// Takes a buffer that MPI may yet use.
  void keep_for_ever(std::vector<std::byte> buffer) { abandoned_.push_back(std::move(buffer)); }

  /// Finalizes MPI if Roundel initialised it. That waits for all ranks, so they must all be alive.
  void stop(const WaitCallback& on_wait);

 private:
  /// `call` may outlive the wait, so it must own what it uses.
  template <typename Call>
  auto run(Call call, const WaitCallback& on_wait);
  void serve();

  Plugin* plugin_;
  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::vector<std::byte>> abandoned_;
};

/// Throws if a function of the plugin has returned a cause.
void check(const char* cause);

}  // namespace roundel::mpi
