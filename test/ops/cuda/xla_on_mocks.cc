// Calls Roundel's custom calls for CUDA as XLA does on a GPU, but from a program on the CPU and
// with the mocks. test/support/mock_xla_cuda.py puts these functions in their place.
//
// Each call gets buffers at new addresses, whose contents are still on their way. Afterwards only
// the call's own stream is waited for, and the buffers are freed. The mocks abort the process
// unless every use of them was ordered with that stream.

#include <array>
#include <atomic>
#include <bit>
#include <boost/core/noncopyable.hpp>
#include <cstring>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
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

Driver driver;
mock::Controls* mocks = nullptr;
CUcontext context = nullptr;
CUstream stream = nullptr;
std::atomic<bool> holds_stream = false;

struct CurrentContext : boost::noncopyable {
  CurrentContext() { driver.cuCtxPushCurrent(context); }
  ~CurrentContext() { driver.cuCtxPopCurrent(nullptr); }
};

/// Blocks a stream until the promise is destroyed.
std::promise<void> hold_stream(CUstream held) {
  const auto wait = [](void* released) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(released))->wait();
  };
  std::promise<void> release;
  driver.cuLaunchHostFunc(held, wait, new std::future(release.get_future()));
  return release;
}

struct HostBuffer {
  void* data;
  std::size_t bytes;
};

/// Returns garbage. An empty buffer has no address.
void* allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (bytes == 0) return memory;
  driver.cuMemAlloc(reinterpret_cast<CUdeviceptr*>(&memory), bytes);
  return std::memset(memory, 0xFF, bytes);
}

void enqueue_copy(void* to, void* from, std::size_t bytes) {
  if (bytes == 0) return;
  driver.cuMemcpyAsync(std::bit_cast<CUdeviceptr>(to), std::bit_cast<CUdeviceptr>(from), bytes,
                       stream);
}

/// `buffers` has the operands and then the results. `call` gets their counterparts on the GPU.
void run_on_gpu(std::span<const HostBuffer> buffers, std::size_t operands,
                const std::function<void(void**)>& call) {
  std::optional<CurrentContext> current(std::in_place);
  std::vector<void*> on_gpu;
  for (const HostBuffer& each : buffers) on_gpu.push_back(allocate(each.bytes));
  // Freeing these only now keeps this call from getting the previous one's addresses.
  static std::vector<void*> previous;
  for (void* each : std::exchange(previous, on_gpu)) {
    driver.cuMemFree(std::bit_cast<CUdeviceptr>(each));
  }
  std::promise<void> hold = holds_stream ? hold_stream(stream) : std::promise<void>();
  for (std::size_t i = 0; i < operands; ++i) {
    enqueue_copy(on_gpu[i], buffers[i].data, buffers[i].bytes);
  }

  current.reset();  // XLA does not promise a current context.
  call(on_gpu.data());
  current.emplace();

  for (std::size_t i = operands; i < buffers.size(); ++i) {
    enqueue_copy(buffers[i].data, on_gpu[i], buffers[i].bytes);
  }
  hold = {};
  driver.cuStreamSynchronize(stream);
}

std::size_t element_bytes(DataType type) {
  switch (type) {
    using enum DataType;
    case token: return 0;
    case int16:
    case uint16:
    case float16:
    case bfloat16: return 2;
    case int32:
    case uint32:
    case float32: return 4;
    case int64:
    case uint64:
    case float64:
    case complex64: return 8;
    case complex128: return 16;
    default: return 1;
  }
}

using Handler = Error*(const Frame*);
Handler* collective_handler = nullptr;
Handler* reducer_handler = nullptr;

Error* run_for_jax(Handler* handler, const Frame& given) {
  if (given.extensions != nullptr) return handler(&given);
  std::vector<Buffer> buffers;
  std::vector<HostBuffer> on_host;
  for (const Buffers& list : {given.arguments, given.results}) {
    for (const Buffer* each : std::span(list.buffers, static_cast<std::size_t>(list.count))) {
      std::size_t bytes = element_bytes(each->type);
      for (std::int64_t axis = 0; axis < each->rank; ++axis) {
        bytes *= static_cast<std::size_t>(each->shape[axis]);
      }
      buffers.push_back(*each);
      on_host.push_back({each->data, bytes});
    }
  }
  Api api = *given.api;
  api.get_stream = [](StreamArguments* asked) -> Error* {
    asked->stream = *static_cast<CUstream*>(asked->context);
    return nullptr;
  };

  Error* error = nullptr;
  run_on_gpu(on_host, static_cast<std::size_t>(given.arguments.count), [&](void** on_gpu) {
    std::vector<const Buffer*> pointers;
    for (Buffer& each : buffers) {
      each.data = *on_gpu++;
      pointers.push_back(&each);
    }
    Frame frame = given;
    frame.api = &api;
    frame.context = static_cast<void*>(&stream);
    frame.arguments.buffers = pointers.data();
    frame.results.buffers = pointers.data() + given.arguments.count;
    error = handler(&frame);
  });
  return error;
}

/// The first operand has the target for CUDA, the numbers of further operands and of results, and
/// then the bytes of each.
void run_for_tensorflow(void* output, void** operands, const char* text, std::size_t size,
                        void* status) {
  using Target = void(void*, void**, const char*, std::size_t, void*);
  const auto* const words = static_cast<const std::size_t*>(*operands++);
  const auto [target, operand_count, result_count] = std::array{words[0], words[1], words[2]};
  void* const* const results = result_count == 1 ? &output : static_cast<void**>(output);
  std::vector<HostBuffer> buffers;
  for (std::size_t i = 0; i < operand_count + result_count; ++i) {
    buffers.push_back({i < operand_count ? operands[i] : results[i - operand_count], words[3 + i]});
  }
  run_on_gpu(buffers, operand_count, [&](void** on_gpu) {
    std::bit_cast<Target*>(target)(stream, on_gpu, text, size, status);
  });
}

}  // namespace

extern "C" {

void open_gpu(int ordinal) {
  void* const library = ::dlopen(cuda::kCudaLibrary, RTLD_NOW);
  driver.resolve(library);
  mocks = static_cast<mock::Controls*>(::dlsym(library, mock::kControls));
  driver.cuDevicePrimaryCtxRetain(&context, ordinal);
  const CurrentContext current;
  driver.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
}

/// If so, the stream is blocked until the custom call has returned. One that waits for it hangs.
void set_holds_stream(int holds) {
  holds_stream = holds != 0;
}

void set_holds_default_stream(int holds) {
  static std::promise<void> hold;
  const CurrentContext current;
  hold = holds != 0 ? hold_stream(nullptr) : std::promise<void>();
}

/// Makes host memory count as the GPU's.
void register_memory(void* address, std::size_t bytes) {
  const CurrentContext current;
  driver.cuMemHostRegister(address, bytes, 0);
}

int plan_launches() {
  return mocks->plan_launches;
}

int nccl_launches() {
  return mocks->nccl_launches;
}

void set_jax_handlers(Handler* collective, Handler* reducer) {
  collective_handler = collective;
  reducer_handler = reducer;
}

Error* jax_collective(const Frame* frame) {
  return run_for_jax(collective_handler, *frame);
}

Error* jax_reducer(const Frame* frame) {
  return run_for_jax(reducer_handler, *frame);
}

// These two take XLA's registry of targets, and one of its methods.
void register_tensorflow_target(void* registry,
                                void (*add)(void*, const std::string&, void*, const std::string&),
                                const char* name) {
  add(registry, name, reinterpret_cast<void*>(run_for_tensorflow), "Host");
}

void* find_cuda_target(void* registry, void* (*find)(void*, const std::string&, const std::string&),
                       const char* name) {
  return find(registry, name, "CUDA");
}
}

}  // namespace roundel::xla
