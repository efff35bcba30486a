#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/descriptor.h"
#include "base/non_movable.h"
#include "ops/cuda/device_log.h"
#include "ops/cuda/pack_args.h"

// NOLINTBEGIN(readability-identifier-naming): as cuda.h and nccl.h name them.
struct CUevent_st;
struct CUstream_st;
struct ncclComm;
// NOLINTEND(readability-identifier-naming)

namespace roundel::cuda {

using Stream = CUstream_st*;
using UniqueId = std::array<std::byte, 128>;

struct [[nodiscard]] Status {
  enum class Code : std::uint8_t {
    done,
    pending,
    failed,
    /// A failure that another rank's death or abort could have caused.
    remote_error,
  };

  Code code = Code::done;
  /// The message of a failure. It is valid until the thread's next call.
  const char* cause = nullptr;
};

/// The arguments of one NCCL collective, send or receive.
struct Call {
  enum class Kind : std::uint8_t {
    allreduce,
    reducescatter,
    reduce,
    allgather,
    broadcast,
    send,
    receive
  };

  Kind kind{};
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  /// The number of elements for each member.
  std::size_t count = 0;
  /// The root or the peer, as a rank of the communicator.
  std::size_t peer = 0;
  /// Must be a dtype that NCCL supports. `op` must be Sum, Min, Max or Product.
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
};

/// The CUDA and NCCL calls that Roundel uses, on one GPU. They are implemented in a separate
/// library, the only one built with those headers. The two libraries may each have their own C++
/// runtime, so no exception and no owning type crosses this interface.
///
/// Any thread may call it, whatever its current context, but only one at a time for a communicator.
class Plugin : NonMovable {
 public:
  struct Properties {
    int nccl_version = 0;
    std::array<std::byte, 16> uuid{};
  };

  virtual Status load_driver() noexcept = 0;
  /// The only call that works after `load_driver` alone.
  virtual Status ordinal_of(Stream stream, int& ordinal) noexcept = 0;

  /// Loads the driver, NCCL and the kernels.
  virtual Status start(int ordinal, Properties& properties) noexcept = 0;
  /// Frees all memory, streams and events, and the plugin itself. May wait for the device.
  virtual void release() noexcept = 0;

  virtual Status allocate(std::size_t bytes, std::byte*& memory) noexcept = 0;
  /// Allocates host memory that kernels can access.
  virtual Status allocate_pinned(std::size_t bytes, std::byte*& memory) noexcept = 0;
  /// Returns the device that owns `address`, or -1 if CUDA does not know the address.
  virtual int ordinal_of(const void* address) noexcept = 0;
  /// Returns false if CUDA cannot tell.
  virtual bool is_one_allocation(const void* first, const void* last) noexcept = 0;

  /// Returns the id of the graph capture that the stream is in, or 0 if there is none.
  virtual std::uint64_t capture_id(Stream stream) noexcept = 0;
  /// Has CUDA call `release` once the graph that `stream` is capturing, and every instance of it,
  /// is destroyed. `release` must not call CUDA.
  virtual Status attach_to_graph(Stream stream, void (*release)(void*), void* object) noexcept = 0;

  virtual Status create_stream(Stream& stream) noexcept = 0;
  virtual Status create_event(CUevent_st*& event) noexcept = 0;
  virtual Status record(CUevent_st* event, Stream stream) noexcept = 0;
  /// Makes the stream wait, not the caller.
  virtual Status wait(Stream stream, CUevent_st* event) noexcept = 0;
  virtual Status query(CUevent_st* event) noexcept = 0;
  virtual Status query(Stream stream) noexcept = 0;
  virtual Status launch(const PackArgs& args, Stream stream) noexcept = 0;
  virtual Status launch(const LogArgs& args, Stream stream) noexcept = 0;
  /// Either side may be in the host's memory. Unlike the calls above, this waits for the stream.
  virtual Status copy(std::byte* to, const std::byte* from, std::size_t bytes,
                      Stream stream) noexcept = 0;

  // These call NCCL. After `init_comm`, `enqueue` or `finalize`, a communicator accepts only
  // `query` and `abort` until `query` stops returning pending. On a blocking communicator, those
  // three calls wait for the other ranks instead.
  virtual Status get_unique_id(UniqueId& id) noexcept = 0;
  /// If this sets `comm` and then fails, the caller must still abort `comm`.
  virtual Status init_comm(const UniqueId& id, int members, int member, bool is_blocking,
                           ncclComm*& comm) noexcept = 0;
  /// Issues the calls as one NCCL group.
  virtual Status enqueue(ncclComm* comm, Stream stream, const Call* calls,
                         std::size_t count) noexcept = 0;
  virtual Status query(ncclComm* comm) noexcept = 0;
  virtual Status finalize(ncclComm* comm) noexcept = 0;
  // These two may wait forever, for other ranks or for graphs that captured the communicator.
  virtual void destroy(ncclComm* comm) noexcept = 0;
  virtual void abort(ncclComm* comm) noexcept = 0;

 protected:
  ~Plugin() = default;
};

/// The library exports two symbols: a function that returns a new plugin or null, and an int with
/// the NCCL version that the library was built with.
inline constexpr const char* kOpenPlugin = "roundel_open_nccl_plugin";
inline constexpr const char* kBuiltVersion = "roundel_nccl_plugin_version";

}  // namespace roundel::cuda
