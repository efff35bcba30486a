#pragma once

#include <cstddef>

#include "base/non_movable.h"

namespace roundel::mpi {

/// The MPI calls that Roundel uses. They are implemented in a separate library, the only one that
/// links to MPI, so the runtime works without MPI installed. The two libraries may each have their
/// own C++ runtime, so no exception and no standard library type crosses this interface.
///
/// A function that returns text returns null on success, or an error message that is valid until
/// the next call. One thread at a time may call the functions.
class Plugin : NonMovable {
 public:
  struct World {
    int rank = 0;
    int size = 0;
    /// Sending needs MPI_THREAD_MULTIPLE, because the application may also be calling MPI.
    bool multithreaded = false;
  };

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

  virtual const char* isend(const std::byte* data, int size, int peer, int tag) noexcept = 0;
  virtual const char* irecv(std::byte* data, int size, int peer, int tag) noexcept = 0;
  /// Makes progress, and sets `done` if all outstanding requests have completed.
  virtual const char* test(bool& done) noexcept = 0;
  /// Cancels and frees all outstanding requests. MPI may still access their buffers at any time.
  virtual void abandon() noexcept = 0;

 protected:
  ~Plugin() = default;
};

/// The plugin's only exported function. Its result is never freed and the library is never closed,
/// because MPI cannot be initialized twice.
inline constexpr const char* kOpenPlugin = "roundel_open_mpi_plugin";

}  // namespace roundel::mpi
