#pragma once

#include <cstddef>

#include "base/non_movable.h"

namespace roundel::mpi {

/// All that Roundel needs of MPI. It is implemented in a library of its own, the only one that
/// links to MPI, so that the rest runs where none is installed. The two may each carry their own
/// C++ library: no exception and no standard type crosses this interface.
///
/// Functions that return text return null on success, or a cause that lasts until the next call.
/// One thread at a time may call them.
class Plugin : NonMovable {
 public:
  struct World {
    int rank = 0;
    int size = 0;
    /// Without MPI_THREAD_MULTIPLE nothing can be sent, since the program may be using MPI too.
    bool multithreaded = false;
  };

  /// Initialises MPI unless the program has. Blocks until all ranks call it.
  virtual const char* start(World& world) noexcept = 0;
  /// Makes these ranks of the world the ones that later calls are among. Blocks until they all call
  /// it, unless they have before.
  virtual const char* join(const int* members, int count) noexcept = 0;
  /// From the first member. Blocks.
  virtual const char* broadcast(void* data, int size) noexcept = 0;
  [[nodiscard]] virtual int largest_tag() const noexcept = 0;
  /// Finalizes MPI if `start` initialised it. Blocks until all ranks call it.
  virtual void stop() noexcept = 0;

  virtual const char* begin_send(const std::byte* data, int size, int peer, int tag) noexcept = 0;
  virtual const char* begin_receive(std::byte* data, int size, int peer, int tag) noexcept = 0;
  /// Makes progress, and says whether all that was begun is done.
  virtual const char* test(bool& done) noexcept = 0;
  /// Forgets all that was begun. MPI may go on using the buffers for ever.
  virtual void abandon() noexcept = 0;

 protected:
  Plugin() = default;
  ~Plugin() = default;
};

/// The type of the library's one symbol. What it returns is never freed, nor the library closed,
/// since MPI cannot be initialised twice.
using OpenPlugin = Plugin*();
inline constexpr const char* kOpenPlugin = "roundel_open_mpi_plugin";

}  // namespace roundel::mpi
