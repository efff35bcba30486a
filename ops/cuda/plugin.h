#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/descriptor.h"
#include "base/non_movable.h"
#include "ops/cuda/moves.h"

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
    /// Failed, as it would if another rank had died or aborted.
    cut_off,
  };

  Code code = Code::done;
  /// Of a failure. It lasts until the thread's next call.
  const char* cause = nullptr;
};

/// One of NCCL's collectives, or one end of a transfer.
struct Call {
  enum class Kind : std::uint8_t { allreduce, reducescatter, allgather, broadcast, send, receive };

  Kind kind{};
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  /// In elements, and for each member.
  std::size_t count = 0;
  /// The root, or the other end, by its number in the communicator.
  std::size_t peer = 0;
  /// One that NCCL has, and Sum, Min, Max or Product.
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
};

/// All that Roundel needs of CUDA and NCCL, on one GPU. It is implemented in a library of its own,
/// the only one that is built with their headers. The two may each carry their own C++ library: no
/// exception, and nothing that owns memory, crosses this interface.
///
/// Any thread may call it, whatever its current context, but only one at a time may call NCCL.
class Plugin : NonMovable {
 public:
  struct Resources {
    int nccl_version = 0;
    std::array<std::byte, 16> uuid{};
    /// The one on which kernels and calls are queued.
    Stream stream = nullptr;
    std::byte* device_buffer = nullptr;
    /// Kernels can reach it too.
    std::byte* host_buffer = nullptr;
  };

  /// Loads the driver and NCCL, and gets all that will be needed of the GPU.
  virtual Status start(int ordinal, std::size_t device_bytes, std::size_t host_bytes,
                       Resources& resources) noexcept = 0;
  /// Frees all of that, the events and the plugin itself. May wait for the device.
  virtual void release() noexcept = 0;

  /// -1 if CUDA does not know the address.
  virtual int ordinal_of(const void* address) noexcept = 0;
  virtual bool is_capturing(Stream stream) noexcept = 0;

  virtual Status create(CUevent_st*& event) noexcept = 0;
  virtual Status record(CUevent_st* event, Stream stream) noexcept = 0;
  /// Makes the stream wait, not the caller.
  virtual Status wait(Stream stream, CUevent_st* event) noexcept = 0;
  virtual Status query(CUevent_st* event) noexcept = 0;
  virtual Status query(Stream stream) noexcept = 0;
  virtual Status launch(const Moves& moves) noexcept = 0;

  // These call NCCL. After `join`, `enqueue` or `finalize`, a communicator takes nothing but
  // `query` and `abort` for as long as `query` says that it is pending.
  virtual Status create(UniqueId& id) noexcept = 0;
  /// Unless `comm` is still null, it must be aborted even if this fails.
  virtual Status join(const UniqueId& id, int members, int member, ncclComm*& comm) noexcept = 0;
  /// As one group.
  virtual Status enqueue(ncclComm* comm, const Call* calls, std::size_t count) noexcept = 0;
  virtual Status query(ncclComm* comm) noexcept = 0;
  virtual Status finalize(ncclComm* comm) noexcept = 0;
  // Both may wait for other ranks, without end.
  virtual void destroy(ncclComm* comm) noexcept = 0;
  virtual void abort(ncclComm* const* comms, std::size_t count) noexcept = 0;

 protected:
  Plugin() = default;
  ~Plugin() = default;
};

/// The library's two symbols: a function that makes a plugin or returns null, and the version of
/// NCCL that it was built with, an int.
using OpenPlugin = Plugin*();
inline constexpr const char* kOpenPlugin = "roundel_open_nccl_plugin";
inline constexpr const char* kBuiltVersion = "roundel_nccl_plugin_version";

}  // namespace roundel::cuda
