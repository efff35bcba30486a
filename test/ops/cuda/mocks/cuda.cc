#include <algorithm>
#include <bit>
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
}  // namespace mock

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// readability-non-const-parameter): cuda.h has chosen the names and the types.
struct CUctx_st {};

struct CUevent_st {
  mock::Clock clock;
};

struct CUstream_st {
  mock::Clock clock;
  std::deque<std::function<void()>> tasks;
  std::uint64_t finished = 0;
  bool has_thread = false;
  bool is_reserved = false;
  bool is_capturing = false;
};

namespace mock {
namespace {

struct Allocation {
  std::size_t size;
  int ordinal;
  Clock writes;
  Clock accesses;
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

/// Checks that the thread has a context, and locks the driver.
std::unique_lock<std::mutex> lock_with_context() {
  current_ordinal();
  return std::unique_lock(driver().mutex);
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
  const auto lock = lock_with_context();
  if (::posix_memalign(address, 256, size) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  driver().allocations.emplace(static_cast<std::byte*>(*address),
                               Allocation{size, current_ordinal()});
  ++mock_controls.allocations;
  return CUDA_SUCCESS;
}

/// Stricter than CUDA, which would synchronize first. A framework's caching allocator does not.
CUresult deallocate(void* address) {
  const auto lock = lock_with_context();
  const auto found = driver().allocations.find(static_cast<std::byte*>(address));
  if (found == driver().allocations.end()) return CUDA_ERROR_INVALID_VALUE;
  if (!covers(driver().seen, found->second.accesses)) {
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

void enqueue(CUstream handle, std::span<const Access> accesses, std::function<void()> task) {
  const auto lock = lock_with_context();
  CUstream_st& stream = driver().stream(handle);
  require(!stream.is_reserved, "a stream is used while NCCL's launch on it is in progress");
  merge(stream.clock, driver().seen);
  const std::uint64_t number = ++stream.clock[&stream];
  for (const auto& [address, size, writes] : accesses) {
    Allocation* const memory = driver().find(address, size);
    require(memory != nullptr, "an access is out of bounds, or its memory is released");
    if (memory == nullptr) continue;
    require(covers(stream.clock, writes ? memory->accesses : memory->writes),
            "two streams use the same memory with no event between them");
    memory->accesses[&stream] = number;
    if (writes) memory->writes[&stream] = number;
  }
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

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) {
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

CUresult cuMemFree(CUdeviceptr address) {
  return deallocate(std::bit_cast<void*>(address));
}

CUresult cuMemFreeHost(void* address) {
  return deallocate(address);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const auto lock = lock_with_context();
  const Allocation* const memory = driver().find(std::bit_cast<void*>(address), 1);
  if (memory == nullptr || attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *static_cast<int*>(value) = memory->ordinal;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  auto* const target = std::bit_cast<void*>(to);
  auto* const source = std::bit_cast<void*>(from);
  enqueue(stream, std::array{Access{source, size, false}, Access{target, size, true}},
          [=] { std::memcpy(target, source, size); });
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  const auto lock = lock_with_context();
  require(flags == CU_STREAM_NON_BLOCKING, "a stream would hold up the default stream");
  *stream = &driver().streams.emplace_back();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) {
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  const auto lock = lock_with_context();
  return driver().observe(driver().stream(stream).clock);
}

CUresult cuStreamSynchronize(CUstream stream) {
  auto lock = lock_with_context();
  const Clock end = driver().stream(stream).clock;
  driver().progressed.wait(lock, [&] { return driver().observe(end) == CUDA_SUCCESS; });
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  const auto lock = lock_with_context();
  driver().stream(stream).is_capturing = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph*) {
  const auto lock = lock_with_context();
  driver().stream(stream).is_capturing = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const auto lock = lock_with_context();
  *status = driver().stream(stream).is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                 : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  auto lock = lock_with_context();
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
  const CUstream_st& stream = driver().stream(handle);
  require(!stream.is_reserved, "an event is recorded while NCCL's launch is in progress");
  event->clock = stream.clock;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const auto lock = lock_with_context();
  return driver().observe(event->clock);
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  constexpr std::uint32_t kFatbinMagic = 0xBA55ED50;
  const bool is_fatbin = *static_cast<const std::uint32_t*>(image) == kFatbinMagic;
  return is_fatbin ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*) {
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) {
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  using namespace roundel::cuda;
  if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  const auto args = std::make_shared<const PackArgs>(*static_cast<const PackArgs*>(arguments[0]));
  std::vector<Access> accesses;
  for (const CopyRegion& region : std::span(args->regions).first(args->region_count)) {
    const auto addresses = std::bit_cast<std::uintptr_t>(region.tensor) |
                           std::bit_cast<std::uintptr_t>(args->flat + region.offset);
    require(addresses % region.width == 0, "an access is not aligned");
    accesses.push_back({args->flat + region.offset, region.size, args->is_pack});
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
