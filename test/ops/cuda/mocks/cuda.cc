#include <algorithm>
#include <bit>
#include <boost/core/noncopyable.hpp>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/cuda/kernel.h"
#include "test/ops/cuda/mocks/device.h"

mock::Controls mock_controls;

namespace mock {
namespace {

/// A vector clock: for each stream, how many of its tasks happen before some point.
using Clock = std::map<CUstream, std::uint64_t>;

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, count] : from) into[stream] = std::max(into[stream], count);
}

bool covers(Clock& later, const Clock& earlier) {
  return std::ranges::all_of(earlier,
                             [&](auto entry) { return later[entry.first] >= entry.second; });
}

}  // namespace

/// The latest tasks that have used some memory.
struct Uses {
  Clock writes;
  Clock accesses;
};

/// A stream capture. It has clocks of its own, because its tasks do not run until a replay.
struct Capture {
  std::uint64_t id = 0;
  CUstream origin = nullptr;
  CUstreamCaptureMode mode{};
  /// Null once the capture has ended.
  CUgraph graph = nullptr;
  /// For each stream that has joined the capture.
  std::map<CUstream, Clock> clocks;
  std::map<const void*, Uses> uses;
};

}  // namespace mock

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// readability-non-const-parameter): cuda.h has chosen the names and the types.
struct CUctx_st {};

struct CUfunc_st {};

struct CUgraph_st {
  /// In the order of capture, which respects every dependency.
  std::vector<std::function<void(CUstream)>> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> objects;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUuserObject_st : boost::noncopyable {
  CUuserObject_st(void* object, CUhostFn destroy) : object(object), destroy(destroy) {}
  ~CUuserObject_st() { destroy(object); }
  void* object;
  CUhostFn destroy;
};

struct CUevent_st {
  mock::Clock clock;
  /// Set if it was last recorded in a capture, whose clocks `clock` then counts in.
  std::shared_ptr<mock::Capture> capture;
};

struct CUstream_st {
  CUcontext context = nullptr;
  mock::Clock clock;
  std::deque<std::function<void()>> tasks;
  std::uint64_t finished = 0;
  bool has_thread = false;
  bool is_reserved = false;
  std::shared_ptr<mock::Capture> capture;
};

namespace mock {
namespace {

struct Allocation {
  std::size_t size;
  int ordinal;
  Uses uses;
};

struct Driver {
  std::mutex mutex;
  std::condition_variable progressed;
  std::array<CUctx_st, 16> contexts;
  /// The first is the default stream. None is ever freed, because clocks refer to them.
  std::deque<CUstream_st> streams{1};
  std::map<const std::byte*, Allocation, std::greater<>> allocations;
  /// The tasks that the host has observed to be finished.
  Clock seen;
  std::uint64_t captures = 0;
  CUfunc_st log_kernel;

  CUstream_st& stream(CUstream handle) { return handle != nullptr ? *handle : streams.front(); }

  /// Null if the range is not within one allocation.
  Allocation* find(const void* address, std::size_t size) {
    const auto* const begin = static_cast<const std::byte*>(address);
    const auto found = allocations.lower_bound(begin);
    if (found == allocations.end() || begin + size > found->first + found->second.size)
      return nullptr;
    return &found->second;
  }

  static bool has_reached(const Clock& clock) {
    return std::ranges::all_of(clock,
                               [](auto entry) { return entry.first->finished >= entry.second; });
  }

  CUresult observe(const Clock& clock) {
    if (!has_reached(clock)) return CUDA_ERROR_NOT_READY;
    merge(seen, clock);
    return CUDA_SUCCESS;
  }
};

/// Never destroyed, since streams may run while the process exits.
Driver& driver() {
  static Driver& instance = *new Driver();
  return instance;
}

thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/// Checks that the thread has a context, and locks the driver.
std::unique_lock<std::mutex> lock_with_context() {
  current_ordinal();
  return std::unique_lock(driver().mutex);
}

/// For calls such as allocations and queries, which would invalidate any thread's capture.
std::unique_lock<std::mutex> lock_for_unsafe_call() {
  auto lock = lock_with_context();
  const auto is_strict = [](const CUstream_st& stream) {
    return stream.capture && stream.capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  };
  require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              std::ranges::none_of(driver().streams, is_strict),
          "an unsafe call is made during a capture");
  return lock;
}

/// Counts a task on `clock`, and checks that it follows the other uses of its memory.
template <typename UsesOf>
void add_task(CUstream_st& stream, Clock& clock, std::span<const Access> accesses, UsesOf uses_of) {
  require(!stream.is_reserved, "a stream is used while NCCL's launch on it is in progress");
  const std::uint64_t number = ++clock[&stream];
  for (const auto& [address, size, writes] : accesses) {
    Allocation* const memory = driver().find(address, size);
    require(memory != nullptr, "an access is out of bounds, or its memory is released");
    if (memory == nullptr) continue;
    Uses& uses = uses_of(*memory);
    require(covers(clock, writes ? uses.accesses : uses.writes),
            "two streams use the same memory with no event between them");
    uses.accesses[&stream] = number;
    if (writes) uses.writes[&stream] = number;
  }
}

void run_stream(CUstream_st& stream) {
  std::unique_lock lock(driver().mutex);
  // Wait briefly for more tasks, because starting a thread costs more than running most tasks.
  while (driver().progressed.wait_for(lock, std::chrono::milliseconds(200),
                                      [&] { return !stream.tasks.empty(); })) {
    const std::function<void()> task = std::move(stream.tasks.front());
    stream.tasks.pop_front();
    lock.unlock();
    task();
    lock.lock();
    ++stream.finished;
    driver().progressed.notify_all();
  }
  stream.has_thread = false;
}

CUresult allocate(void** address, std::size_t size) {
  const auto lock = lock_for_unsafe_call();
  if (::posix_memalign(address, 256, size) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  driver().allocations.emplace(static_cast<std::byte*>(*address),
                               Allocation{size, current_ordinal()});
  ++mock_controls.allocations;
  return CUDA_SUCCESS;
}

/// Stricter than CUDA, which would synchronize first. A framework's caching allocator does not.
CUresult deallocate(void* address) {
  const auto lock = lock_for_unsafe_call();
  const auto found = driver().allocations.find(static_cast<std::byte*>(address));
  if (found == driver().allocations.end()) return CUDA_ERROR_INVALID_VALUE;
  if (!covers(driver().seen, found->second.uses.accesses)) {
    require(false, "memory is released before the GPU is known to be done with it");
    return CUDA_ERROR_ILLEGAL_STATE;
  }
  driver().allocations.erase(found);
  std::free(address);
  return CUDA_SUCCESS;
}

}  // namespace

void require(bool holds, const std::string& rule) {
  if (holds) return;
  if (const auto handler = mock_controls.on_violation.load()) return handler(rule);
  std::cerr << "broken rule: " + rule + "\n";
  std::abort();
}

int current_ordinal() {
  require(!context_stack.empty(), "the thread has no context");
  return static_cast<int>(context_stack.back() - driver().contexts.data());
}

bool capture(CUstream handle, std::span<const Access> accesses,
             std::function<void(CUstream)> node) {
  const auto lock = lock_with_context();
  CUstream_st& stream = driver().stream(handle);
  Capture* const state = stream.capture.get();
  if (state == nullptr) return false;
  add_task(stream, state->clocks[&stream], accesses,
           [&](Allocation& memory) -> Uses& { return state->uses[&memory]; });
  state->graph->nodes.push_back(std::move(node));
  return true;
}

void enqueue(CUstream handle, std::span<const Access> accesses, std::function<void()> task) {
  const auto replay = [task, used = std::vector(accesses.begin(), accesses.end())](CUstream on) {
    enqueue(on, used, task);
  };
  if (capture(handle, accesses, replay)) return;

  const auto lock = lock_with_context();
  CUstream_st& stream = driver().stream(handle);
  merge(stream.clock, driver().seen);
  add_task(stream, stream.clock, accesses, [](Allocation& memory) -> Uses& { return memory.uses; });
  stream.tasks.push_back(std::move(task));
  if (!std::exchange(stream.has_thread, true)) std::thread(run_stream, std::ref(stream)).detach();
  driver().progressed.notify_all();
}

void reserve(CUstream stream, bool reserved) {
  const std::scoped_lock lock(driver().mutex);
  driver().stream(stream).is_reserved = reserved;
}

}  // namespace mock

using namespace mock;

CUresult cuInit(unsigned) {
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the mock refuses";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(driver().contexts.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < std::ssize(driver().contexts) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {{static_cast<char>(mock_controls.has_one_gpu ? 0 : device)}};
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &driver().contexts.at(static_cast<std::size_t>(device));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  current_ordinal();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_ordinal();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return allocate(reinterpret_cast<void**>(address), size);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned) {
  return cuMemAlloc(address, size);
}

CUresult cuMemAllocHost(void** address, std::size_t size) {
  return allocate(address, size);
}

CUresult cuMemHostRegister(void* address, std::size_t size, unsigned) {
  const auto lock = lock_for_unsafe_call();
  driver().allocations.emplace(static_cast<std::byte*>(address),
                               Allocation{size, current_ordinal()});
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  return deallocate(std::bit_cast<void*>(address));
}

CUresult cuMemFreeHost(void* address) {
  return deallocate(address);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const auto lock = lock_with_context();
  const Allocation* const memory = driver().find(std::bit_cast<void*>(address), 1);
  if (memory == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
    *static_cast<int*>(value) = memory->ordinal;
  } else if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) {
    *static_cast<std::uint64_t*>(value) = std::bit_cast<std::uintptr_t>(memory);
  } else {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  auto* const target = std::bit_cast<void*>(to);
  auto* const source = std::bit_cast<void*>(from);
  enqueue(stream, std::array{Access{source, size, false}, Access{target, size, true}},
          [=] { std::memcpy(target, source, size); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  auto* const target = std::bit_cast<void*>(to);
  auto* const source = std::bit_cast<void*>(from);
  std::vector accesses{Access{source, size, false}, Access{target, size, true}};
  std::erase_if(accesses, [](const Access& access) {
    const auto lock = lock_with_context();
    return driver().find(access.address, 1) == nullptr;
  });
  require(!accesses.empty(), "neither side of a copy is the GPU's memory");
  enqueue(stream, accesses, [=] { std::memcpy(target, source, size); });
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  const auto lock = lock_with_context();
  require(flags == CU_STREAM_NON_BLOCKING, "a stream would hold up the default stream");
  *stream = &driver().streams.emplace_back();
  (*stream)->context = context_stack.back();
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) {
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  const auto lock = lock_for_unsafe_call();
  require(!driver().stream(stream).capture, "a stream is queried during its capture");
  return driver().observe(driver().stream(stream).clock);
}

CUresult cuStreamSynchronize(CUstream stream) {
  auto lock = lock_for_unsafe_call();
  require(!driver().stream(stream).capture, "a stream is synchronized during its capture");
  const Clock end = driver().stream(stream).clock;
  driver().progressed.wait(lock, [&] { return driver().observe(end) == CUDA_SUCCESS; });
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const auto lock = lock_with_context();
  if (stream == nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  stream->capture = std::make_shared<Capture>(Capture{
      .id = driver().captures++, .origin = stream, .mode = mode, .graph = new CUgraph_st()});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const auto lock = lock_with_context();
  const std::shared_ptr<Capture> ended = stream->capture;
  if (!ended || ended->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  Clock& end = ended->clocks[stream];
  for (const auto& [member, clock] : ended->clocks) {
    require(covers(end, clock), "a capture ends before a stream that it forked has been joined");
    member->capture = nullptr;
  }
  *graph = std::exchange(ended->graph, nullptr);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode**,
#if CUDA_VERSION >= 13000
                                const CUgraphEdgeData**,
#endif
                                std::size_t*) {
  const auto lock = lock_with_context();
  const Capture* const state = driver().stream(stream).capture.get();
  *status = state != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (state != nullptr) std::tie(*id, *graph) = std::tie(state->id, state->graph);
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject* made, void* object, CUhostFn destroy, unsigned,
                            unsigned) {
  *made = new CUuserObject_st(object, destroy);
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  const auto lock = lock_with_context();
  graph->objects.emplace_back(object);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  *instance = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  for (const auto& node : instance->nodes) node(stream);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  delete instance;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  auto lock = lock_with_context();
  if (CUstream_st& waiter = driver().stream(stream); event->capture || waiter.capture) {
    const bool is_live = event->capture && event->capture->graph != nullptr;
    const bool is_same = is_live && (!waiter.capture || waiter.capture == event->capture);
    require(is_same, "a wait crosses the border of a capture");
    if (!is_same) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    waiter.capture = event->capture;
    merge(waiter.capture->clocks[&waiter], event->clock);
    return CUDA_SUCCESS;
  }
  const Clock point = event->clock;
  merge(driver().stream(stream).clock, point);
  lock.unlock();
  enqueue(stream, {}, [point] {
    std::unique_lock waiting(driver().mutex);
    driver().progressed.wait(waiting, [&] { return Driver::has_reached(point); });
  });
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  enqueue(stream, {}, [=] { function(argument); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  const auto lock = lock_with_context();
  *event = new CUevent_st();
  ++mock_controls.events;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  const auto lock = lock_with_context();
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  const auto lock = lock_with_context();
  CUstream_st& stream = driver().stream(handle);
  require(!stream.is_reserved, "an event is recorded while NCCL's launch is in progress");
  *event = {stream.capture ? stream.capture->clocks[&stream] : stream.clock, stream.capture};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const auto lock = lock_for_unsafe_call();
  require(!event->capture, "an event from a capture is queried");
  return driver().observe(event->clock);
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  constexpr std::uint32_t kFatbinMagic = 0xBA55ED50;
  const bool is_fatbin = *static_cast<const std::uint32_t*>(image) == kFatbinMagic;
  return is_fatbin ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const bool is_log = std::string_view(name) == roundel::cuda::kLogKernelName;
  *function = is_log ? &driver().log_kernel : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) {
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  using namespace roundel::cuda;
  if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  if (function == &driver().log_kernel) {
    const LogArgs args = *static_cast<const LogArgs*>(arguments[0]);
    enqueue(stream, {}, [args] { kernel::write_log(args); });
    if (args.is_start) ++mock_controls.plan_launches;
    return CUDA_SUCCESS;
  }
  const auto args = std::make_shared<const PackArgs>(*static_cast<const PackArgs*>(arguments[0]));
  std::vector<Access> accesses;
  for (const CopyRegion& region : std::span(args->regions).first(args->region_count)) {
    const auto addresses = std::bit_cast<std::uintptr_t>(region.tensor) |
                           std::bit_cast<std::uintptr_t>(args->flat + region.offset);
    require(addresses % region.width == 0, "an access is not aligned");
    const bool adds_up = args->transform.width != 0;
    accesses.push_back(
        {args->flat + region.offset, adds_up ? sizeof(std::uint64_t) : region.size, args->is_pack});
    accesses.push_back({region.tensor, region.axes == 0 ? region.size : 1, !args->is_pack});
  }
  enqueue(stream, accesses, [=] {
    // Run in reverse, because the kernel must not depend on the order of its threads.
    for (unsigned block = blocks; block-- > 0;) {
      for (unsigned thread = threads; thread-- > 0;) kernel::run_thread(*args, block, thread);
    }
  });
  ++mock_controls.kernels;
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// readability-non-const-parameter)
