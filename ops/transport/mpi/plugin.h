#pragma once

#include <cstddef>
#include <cstdint>

#include "base/non_movable.h"

namespace roundel::mpi {

/// The MPI calls that Roundel uses. They are implemented in a separate library, the only one that
/// links to MPI, so the runtime works without MPI installed. The two libraries may each have their
/// own C++ runtime, so no exception and no standard library type crosses this interface.
///
/// A function that returns text returns null on success, or an error message that is valid until
/// the thread's next call.
class Plugin : NonMovable {
 public:
  struct World {
    int rank = 0;
    int size = 0;
    /// Sending needs MPI_THREAD_MULTIPLE, because the application may also be calling MPI.
    bool multithreaded = false;
  };

  /// The threads that may call MPI, which depend on how it was initialized.
  enum class Callers : std::uint8_t { not_initialized, any_thread, this_thread, another_thread };

  /// Any thread may call this at any time.
  [[nodiscard]] virtual Callers allowed_callers() const noexcept = 0;
  /// Initializes MPI unless the application has. Blocks until all ranks call it.
  virtual const char* start(World& world) noexcept = 0;
  /// Makes later calls use a communicator of these MPI_COMM_WORLD ranks. The first call with a
  /// given list creates the communicator, and blocks until all of its members make that call.
  virtual const char* use_communicator(const int* members, int count) noexcept = 0;
  /// A blocking broadcast from the first member.
  virtual const char* broadcast(void* data, int size) noexcept = 0;
  [[nodiscard]] virtual int max_tag() const noexcept = 0;
  /// Finalizes MPI if `start` initialized it. Blocks until all ranks call it.
  virtual void stop() noexcept = 0;

  // The rest never block. Any thread may call them, and they fail once MPI has been finalized.
  using Request = void*;
  virtual const char* isend(const void* data, int size, int peer, int tag,
                            Request& request) noexcept = 0;
  virtual const char* irecv(void* data, int size, int peer, int tag, Request& request) noexcept = 0;
  /// Makes progress. If the request has completed, sets it to null and `size` to the bytes
  /// received.
  virtual const char* test(Request& request, int& size) noexcept = 0;
  /// Makes a receive that has no message yet complete without one.
  virtual void cancel(Request& request) noexcept = 0;

  /// Sends an empty message.
  virtual const char* signal(int peer, int tag) noexcept = 0;
  /// Receives an empty message from any rank. Sets `peer` to its sender, or to -1 if there is none.
  virtual const char* take_signal(int tag, int& peer) noexcept = 0;

 protected:
  ~Plugin() = default;
};

/// The plugin's only exported function. Its result is never freed and the library is never closed,
/// because MPI cannot be initialized twice.
inline constexpr const char* kOpenPlugin = "roundel_open_mpi_plugin";

}  // namespace roundel::mpi
