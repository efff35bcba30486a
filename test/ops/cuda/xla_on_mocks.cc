// Calls the FFI handlers for CUDA as XLA does on a GPU, but from a program on the CPU and with the
// mocks. test/support/mock_jax_cuda.py registers these functions in the handlers' place.
//
// Each call gets buffers at new addresses, whose contents are still on their way. Afterwards only
// the call's own stream is waited for, and the buffers are freed. The mocks abort the process
// unless every use of them was ordered with that stream.

#include <algorithm>
#include <atomic>
#include <bit>
#include <boost/core/noncopyable.hpp>
#include <cstring>
#include <deque>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "ops/cuda/tables.h"
#include "test/ops/cuda/mocks/controls.h"
#include "third_party/xla_api.h"

namespace roundel::xla {
namespace {

#define XLA_CUDA_FUNCTIONS(X) \
  ROUNDEL_CUDA_FUNCTIONS(X)   \
  X(cuLaunchHostFunc)         \
  X(cuMemHostRegister)

ROUNDEL_TABLE(Driver, XLA_CUDA_FUNCTIONS);

using Handler = Error*(const Frame*);

Driver cuda;
mock::Controls* mocks = nullptr;
CUcontext context = nullptr;
CUstream stream = nullptr;
Handler* collective_handler = nullptr;
Handler* reducer_handler = nullptr;
std::atomic<bool> holds_stream = false;

/// The handlers run without one, because XLA does not promise that a context is current.
struct CurrentContext : boost::noncopyable {
  CurrentContext() { cuda.cuCtxPushCurrent(context); }
  ~CurrentContext() { cuda.cuCtxPopCurrent(nullptr); }
};

std::size_t bytes_of(const Buffer& buffer) {
  std::size_t bytes = 1;
  switch (buffer.type) {
    using enum DataType;
    case token: return 0;
    case int16:
    case uint16:
    case float16:
    case bfloat16: bytes = 2; break;
    case int32:
    case uint32:
    case float32: bytes = 4; break;
    case int64:
    case uint64:
    case float64:
    case complex64: bytes = 8; break;
    case complex128: bytes = 16; break;
    default: break;
  }
  for (const std::int64_t extent : std::span(buffer.shape, static_cast<std::size_t>(buffer.rank))) {
    bytes *= static_cast<std::size_t>(extent);
  }
  return bytes;
}

/// The GPU's counterparts of a frame's operands or results. They start as garbage, and an empty one
/// has no address.
class GpuBuffers : boost::noncopyable {
 public:
  /// Makes `list` refer to them.
  explicit GpuBuffers(Buffers& list)
      : on_host_(list.buffers, static_cast<std::size_t>(list.count)) {
    for (const Buffer* host : on_host_) {
      Buffer& made = on_gpu_.emplace_back(*host);
      made.data = nullptr;
      if (const std::size_t bytes = bytes_of(made); bytes != 0) {
        cuda.cuMemAlloc(reinterpret_cast<CUdeviceptr*>(&made.data), bytes);
        std::memset(made.data, 0xFF, bytes);
      }
      pointers_.push_back(&made);
    }
    list.buffers = pointers_.data();
  }

  ~GpuBuffers() {
    for (const Buffer& each : on_gpu_) cuda.cuMemFree(std::bit_cast<CUdeviceptr>(each.data));
  }

  void enqueue_copies(bool to_gpu) const {
    for (std::size_t i = 0; i < on_gpu_.size(); ++i) {
      const auto gpu = std::bit_cast<CUdeviceptr>(on_gpu_[i].data);
      const auto host = std::bit_cast<CUdeviceptr>(on_host_[i]->data);
      if (gpu == 0) continue;
      cuda.cuMemcpyAsync(to_gpu ? gpu : host, to_gpu ? host : gpu, bytes_of(on_gpu_[i]), stream);
    }
  }

 private:
  std::span<const Buffer* const> on_host_;
  std::deque<Buffer> on_gpu_;
  std::vector<const Buffer*> pointers_;
};

/// Blocks the stream until the promise is destroyed.
std::promise<void> hold_stream() {
  const auto wait = [](void* released) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(released))->wait();
  };
  std::promise<void> release;
  cuda.cuLaunchHostFunc(stream, wait, new std::future(release.get_future()));
  return release;
}

Error* call_on_gpu(Handler* handler, const Frame& given) {
  if (given.extensions != nullptr) return handler(&given);
  Api api = *given.api;
  api.get_stream = [](StreamArguments* asked) -> Error* {
    asked->stream = *static_cast<CUstream*>(asked->context);
    return nullptr;
  };
  Frame frame = given;
  frame.api = &api;
  frame.context = static_cast<void*>(&stream);

  auto current = std::make_unique<CurrentContext>();
  // Freeing these only now keeps this call from getting the previous one's addresses.
  static auto& previous = *new std::deque<GpuBuffers>();
  const GpuBuffers& operands = previous.emplace_back(frame.arguments);
  const GpuBuffers& results = previous.emplace_back(frame.results);
  while (previous.size() > 2) previous.pop_front();
  std::promise<void> hold = holds_stream ? hold_stream() : std::promise<void>();
  operands.enqueue_copies(/*to_gpu=*/true);
  current.reset();

  Error* const error = handler(&frame);

  current = std::make_unique<CurrentContext>();
  results.enqueue_copies(/*to_gpu=*/false);
  hold = {};
  cuda.cuStreamSynchronize(stream);
  return error;
}

}  // namespace

extern "C" {

void start(int ordinal, Handler* collective, Handler* reducer) {
  void* const library = ::dlopen(roundel::cuda::kCudaLibrary, RTLD_NOW);
  cuda.resolve(library);
  mocks = static_cast<mock::Controls*>(::dlsym(library, mock::kControls));
  cuda.cuDevicePrimaryCtxRetain(&context, ordinal);
  const CurrentContext current;
  cuda.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
  collective_handler = collective;
  reducer_handler = reducer;
}

Error* run_collective(const Frame* frame) {
  return call_on_gpu(collective_handler, *frame);
}

Error* run_reducer(const Frame* frame) {
  return call_on_gpu(reducer_handler, *frame);
}

/// If so, the stream is blocked until the handler has returned. One that waits for the GPU hangs.
void set_holds_stream(int holds) {
  holds_stream = holds != 0;
}

/// Makes host memory count as the GPU's.
void register_memory(void* address, std::size_t bytes) {
  const CurrentContext current;
  cuda.cuMemHostRegister(address, bytes, 0);
}

int plan_launches() {
  return mocks->plan_launches;
}

int nccl_launches() {
  return mocks->nccl_launches;
}
}

}  // namespace roundel::xla
