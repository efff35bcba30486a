#include "ops/cuda/plugin.h"

#include <bit>
#include <cstdio>
#include <mutex>
#include <new>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "ops/cuda/tables.h"

// Embeds the fatbin of kernel.cu. The driver picks the code for the GPU, or compiles the PTX.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    "roundel_kernel_image: .incbin \"" ROUNDEL_KERNEL_IMAGE
    "\"\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char roundel_kernel_image;

namespace roundel::cuda {
namespace {

using enum Status::Code;

/// The version in PyTorch 2.1.
constexpr int kMinNcclVersion = NCCL_VERSION(2, 18, 0);

template <typename... Values>
Status failure(Status::Code code, const char* format, Values... values) {
  thread_local std::array<char, 1024> cause;
  std::ignore = std::snprintf(cause.data(), cause.size(), format, values...);
  return {code, cause.data()};
}

template <typename Table>
Status load(Table& table, const char* soname, const char* what, const char* remedy) {
  // If the process has already loaded a library with this soname, dlopen returns that one.
  void* const library = ::dlopen(soname, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    return failure(failed, "cannot load %s: %s. %s", what, ::dlerror(), remedy);
  }
  if (const char* const missing = table.resolve(library)) {
    return failure(failed, "%s is too old: %s lacks %s. %s", what, soname, missing, remedy);
  }
  return {};
}

ncclDataType_t to_nccl(DType dtype) {
  switch (dtype) {
    case DType::int8: return ncclInt8;
    case DType::uint8: return ncclUint8;
    case DType::int32: return ncclInt32;
    case DType::uint32: return ncclUint32;
    case DType::int64: return ncclInt64;
    case DType::uint64: return ncclUint64;
    case DType::float16: return ncclFloat16;
    case DType::bfloat16: return ncclBfloat16;
    case DType::float32: return ncclFloat32;
    case DType::float64: return ncclFloat64;
    default: return static_cast<ncclDataType_t>(ncclNumTypes + 1);  // NCCL rejects it.
  }
}

ncclRedOp_t to_nccl(ReduceOp op) {
  switch (op) {
    case ReduceOp::min: return ncclMin;
    case ReduceOp::max: return ncclMax;
    case ReduceOp::product: return ncclProd;
    default: return ncclSum;
  }
}

// NOLINTNEXTLINE(cppcoreguidelines-virtual-class-destructor): `release` destroys it.
class CudaPlugin final : public Plugin {
 public:
  Status load_driver() noexcept override {
    return load(cuda_, kCudaLibrary, "the CUDA driver",
                "Install NVIDIA's driver, or start the container with its GPUs");
  }

  Status ordinal_of(Stream stream, int& ordinal) noexcept override {
    CUcontext context = nullptr;
    CUresult result = cuda_.cuStreamGetCtx(stream, &context);
    if (result == CUDA_SUCCESS) result = cuda_.cuCtxPushCurrent(context);
    if (result == CUDA_SUCCESS) {
      // A CUdevice is an ordinal, as the CUDA runtime's own devices are.
      result = cuda_.cuCtxGetDevice(&ordinal);
      cuda_.cuCtxPopCurrent(&context);
    }
    return from_cuda(result, "find the stream's GPU");
  }

  Status start(int ordinal, Properties& properties) noexcept override {
    if (const Status status = load_libraries(properties); status.code != done) return status;
    CUuuid uuid{};
    CUresult result = cuda_.cuInit(0);
    if (result == CUDA_SUCCESS) result = cuda_.cuDeviceGet(&device_, ordinal);
    if (result == CUDA_SUCCESS) result = cuda_.cuDeviceGetUuid(&uuid, device_);
    // The primary context is the one that the CUDA runtime, the framework and NCCL use.
    if (result == CUDA_SUCCESS) result = cuda_.cuDevicePrimaryCtxRetain(&context_, device_);
    if (result != CUDA_SUCCESS) return from_cuda(result, "open the GPU");

    const ContextGuard guard(*this);
    // Load the kernels here, because lazy loading at the first launch could wait for the device.
    result = cuda_.cuModuleLoadData(&module_, &roundel_kernel_image);
    if (result == CUDA_SUCCESS) result = cuda_.cuModuleGetFunction(&pack_, module_, kKernelName);
    if (result == CUDA_SUCCESS) result = cuda_.cuModuleGetFunction(&log_, module_, kLogKernelName);
    if (result != CUDA_SUCCESS) {
      return failure(failed,
                     "cannot load Roundel's kernels: %s. They need compute capability 7.5, and a "
                     "driver for CUDA %d or later",
                     describe(result), CUDA_VERSION / 1000);
    }
    properties.uuid = std::bit_cast<decltype(properties.uuid)>(uuid);
    return {};
  }

  void release() noexcept override {
    if (context_ != nullptr) {
      free_resources();
      cuda_.cuDevicePrimaryCtxRelease(device_);
    }
    delete this;
  }

  Status allocate(std::size_t bytes, std::byte*& memory) noexcept override {
    return create(device_memory_, memory, "allocate the buffer that ROUNDEL_STAGING_BYTES sets",
                  [&](CUdeviceptr* made) { return cuda_.cuMemAlloc(made, bytes); });
  }

  Status allocate_pinned(std::size_t bytes, std::byte*& memory) noexcept override {
    return create(pinned_memory_, memory, "allocate pinned host memory",
                  [&](void** made) { return cuda_.cuMemAllocHost(made, bytes); });
  }

  int ordinal_of(const void* address) noexcept override {
    const ContextGuard guard(*this);
    int ordinal = -1;
    const CUresult result = cuda_.cuPointerGetAttribute(
        &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, std::bit_cast<CUdeviceptr>(address));
    return result == CUDA_SUCCESS ? ordinal : -1;
  }

  bool is_one_allocation(const void* first, const void* last) noexcept override {
    const ContextGuard guard(*this);
    const auto buffer_of = [&](const void* address) {
      std::uint64_t id = 0;
      const CUresult result = cuda_.cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                                          std::bit_cast<CUdeviceptr>(address));
      return result == CUDA_SUCCESS ? std::optional(id) : std::nullopt;
    };
    const std::optional<std::uint64_t> id = buffer_of(first);
    return id && id == buffer_of(last);
  }

  std::uint64_t capture_id(Stream stream) noexcept override { return capture_of(stream).id; }

  Status attach_to_graph(Stream stream, void (*release)(void*), void* object) noexcept override {
    CUgraph graph = capture_of(stream).graph;
    const ContextGuard guard(*this);
    CUuserObject handle = nullptr;
    CUresult result =
        cuda_.cuUserObjectCreate(&handle, object, release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (result == CUDA_SUCCESS) {
      result = cuda_.cuGraphRetainUserObject(graph, handle, 1, CU_GRAPH_USER_OBJECT_MOVE);
    }
    return from_cuda(result, "attach a plan to the graph");
  }

  Status create_stream(Stream& stream) noexcept override {
    return create(streams_, stream, "create a stream", [&](CUstream* made) {
      // Other ranks wait for Roundel's streams, so they get priority over the application's work.
      int least = 0;
      int greatest = 0;
      const CUresult result = cuda_.cuCtxGetStreamPriorityRange(&least, &greatest);
      if (result != CUDA_SUCCESS) return result;
      return cuda_.cuStreamCreateWithPriority(made, CU_STREAM_NON_BLOCKING, greatest);
    });
  }

  Status create_event(CUevent& event) noexcept override {
    return create(events_, event, "create an event", [&](CUevent* made) {
      return cuda_.cuEventCreate(made, CU_EVENT_DISABLE_TIMING);
    });
  }

  Status record(CUevent event, Stream stream) noexcept override {
    const ContextGuard guard(*this);
    return from_cuda(cuda_.cuEventRecord(event, stream), "record an event on the stream");
  }

  Status wait(Stream stream, CUevent event) noexcept override {
    const ContextGuard guard(*this);
    return from_cuda(cuda_.cuStreamWaitEvent(stream, event, 0), "make the stream wait");
  }

  Status query(CUevent event) noexcept override {
    const ContextGuard guard(*this);
    return from_cuda(cuda_.cuEventQuery(event), "finish the GPU's work");
  }

  Status query(Stream stream) noexcept override {
    const ContextGuard guard(*this);
    return from_cuda(cuda_.cuStreamQuery(stream), "finish the GPU's work");
  }

  Status launch(const PackArgs& args, Stream stream) noexcept override {
    return launch(pack_, args.tiles, kTileThreads, &args, stream);
  }

  Status launch(const LogArgs& args, Stream stream) noexcept override {
    return launch(log_, 1, 1, &args, stream);
  }

  Status copy(std::byte* to, const std::byte* from, std::size_t bytes,
              Stream stream) noexcept override {
    const ContextGuard guard(*this);
    CUresult result = cuda_.cuMemcpyAsync(std::bit_cast<CUdeviceptr>(to),
                                          std::bit_cast<CUdeviceptr>(from), bytes, stream);
    if (result == CUDA_SUCCESS) result = cuda_.cuStreamSynchronize(stream);
    return from_cuda(result, "copy between the host and the GPU");
  }

  Status get_unique_id(UniqueId& id) noexcept override {
    const ContextGuard guard(*this);
    ncclUniqueId created{};
    const ncclResult_t result = nccl_.ncclGetUniqueId(&created);
    id = std::bit_cast<UniqueId>(created);
    return from_nccl(result);
  }

  Status init_comm(const UniqueId& id, int members, int member, bool is_blocking,
                   ncclComm_t& comm) noexcept override {
    const ContextGuard guard(*this);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = is_blocking ? 1 : 0;
    return from_nccl(nccl_.ncclCommInitRankConfig(&comm, members, std::bit_cast<ncclUniqueId>(id),
                                                  member, &config));
  }

  Status enqueue(ncclComm_t comm, Stream stream, const Call* calls,
                 std::size_t count) noexcept override {
    const ContextGuard guard(*this);
    ncclResult_t result = nccl_.ncclGroupStart();
    if (result != ncclSuccess) return from_nccl(result);
    for (const Call& call : std::span(calls, count)) {
      if (result == ncclSuccess || result == ncclInProgress)
        result = add_to_group(comm, stream, call);
    }
    // End the group even after an error: it is thread-local, and the application may use the
    // thread.
    const ncclResult_t end_result = nccl_.ncclGroupEnd();
    return from_nccl(result == ncclSuccess || result == ncclInProgress ? end_result : result);
  }

  Status query(ncclComm_t comm) noexcept override {
    const ContextGuard guard(*this);
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = nccl_.ncclCommGetAsyncError(comm, &state);
    return from_nccl(result == ncclSuccess ? state : result);
  }

  Status finalize(ncclComm_t comm) noexcept override {
    const ContextGuard guard(*this);
    return from_nccl(nccl_.ncclCommFinalize(comm));
  }

  void destroy(ncclComm_t comm) noexcept override {
    const ContextGuard guard(*this);
    nccl_.ncclCommDestroy(comm);
  }

  void abort(ncclComm_t comm) noexcept override {
    const ContextGuard guard(*this);
    nccl_.ncclCommAbort(comm);
  }

 private:
  /// Makes this GPU's context current for one scope, and relaxes the capture mode so that calls
  /// cannot invalidate another thread's graph capture. A failure here surfaces in the next call.
  class ContextGuard : roundel::NonMovable {
   public:
    explicit ContextGuard(const CudaPlugin& plugin)
        : cuda_(plugin.cuda_), pushed_(cuda_.cuCtxPushCurrent(plugin.context_) == CUDA_SUCCESS) {
      cuda_.cuThreadExchangeStreamCaptureMode(&mode_);
    }
    ~ContextGuard() {
      cuda_.cuThreadExchangeStreamCaptureMode(&mode_);
      CUcontext popped = nullptr;
      if (pushed_) cuda_.cuCtxPopCurrent(&popped);
    }

   private:
    const CudaTable& cuda_;
    bool pushed_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  struct Capture {
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
  };

  ~CudaPlugin() = default;

  /// Calls `make` to create a resource, which `owned` keeps until `release`.
  template <typename Handle, typename Result, typename Make>
  Status create(std::vector<Handle>& owned, Result& result, const char* attempt, Make make) try {
    const ContextGuard guard(*this);
    const std::scoped_lock lock(mutex_);
    const CUresult outcome = make(&owned.emplace_back());
    // NOLINTNEXTLINE(bugprone-bitwise-pointer-cast): only a device address is an integer.
    result = std::bit_cast<Result>(owned.back());
    if (outcome != CUDA_SUCCESS) owned.pop_back();
    return from_cuda(outcome, attempt);
  } catch (const std::bad_alloc&) {
    return {failed, "out of memory"};
  }

  Capture capture_of(Stream stream) {
    const ContextGuard guard(*this);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    Capture capture;
#if CUDA_VERSION >= 13000
    const CUresult result = cuda_.cuStreamGetCaptureInfo(stream, &status, &capture.id,
                                                         &capture.graph, nullptr, nullptr, nullptr);
#else
    const CUresult result = cuda_.cuStreamGetCaptureInfo(stream, &status, &capture.id,
                                                         &capture.graph, nullptr, nullptr);
#endif
    if (result != CUDA_SUCCESS || status == CU_STREAM_CAPTURE_STATUS_NONE) return {};
    ++capture.id;  // CUDA does not promise that its ids are nonzero.
    return capture;
  }

  Status launch(CUfunction kernel, unsigned blocks, unsigned threads, const void* args,
                Stream stream) {
    const ContextGuard guard(*this);
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the driver only copies it.
    void* argument = const_cast<void*>(args);
    return from_cuda(
        cuda_.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, nullptr),
        "launch a kernel");
  }

  Status load_libraries(Properties& properties) {
    constexpr const char* kNcclRemedy =
        "Install NCCL 2.18 or later and put its folder in LD_LIBRARY_PATH, or first import a "
        "framework that brings it, as PyTorch does";
    Status status = load_driver();
    // TensorFlow installs this one too, but loads it only for its own collectives.
    constexpr const char* kNcclOfPip = "$ORIGIN/../../nvidia/nccl/lib/libnccl.so.2";
    const auto opens = [](const char* name) { return ::dlopen(name, RTLD_NOW) != nullptr; };
    const char* const nccl = opens(kNcclLibrary) || !opens(kNcclOfPip) ? kNcclLibrary : kNcclOfPip;
    if (status.code == done) status = load(nccl_, nccl, "NCCL", kNcclRemedy);
    if (status.code == done) status = from_nccl(nccl_.ncclGetVersion(&properties.nccl_version));
    if (status.code != done || properties.nccl_version >= kMinNcclVersion) return status;
    const int version = properties.nccl_version;
    return failure(failed, "NCCL is too old: this process has loaded %d.%d.%d. %s",
                   version / 10'000, version / 100 % 100, version % 100, kNcclRemedy);
  }

  void free_resources() {
    const ContextGuard guard(*this);
    for (CUevent event : events_) cuda_.cuEventDestroy(event);
    for (void* const memory : pinned_memory_) cuda_.cuMemFreeHost(memory);
    for (const CUdeviceptr memory : device_memory_) cuda_.cuMemFree(memory);
    for (CUstream stream : streams_) cuda_.cuStreamDestroy(stream);
    if (module_ != nullptr) cuda_.cuModuleUnload(module_);
  }

  ncclResult_t add_to_group(ncclComm_t comm, Stream stream, const Call& call) const {
    const auto [kind, from, to, count, member, dtype, op] = call;
    const ncclDataType_t type = to_nccl(dtype);
    const auto peer = static_cast<int>(member);
    switch (kind) {
      case Call::Kind::allreduce:
        return nccl_.ncclAllReduce(from, to, count, type, to_nccl(op), comm, stream);
      case Call::Kind::reducescatter:
        return nccl_.ncclReduceScatter(from, to, count, type, to_nccl(op), comm, stream);
      case Call::Kind::reduce:
        return nccl_.ncclReduce(from, to, count, type, to_nccl(op), peer, comm, stream);
      case Call::Kind::allgather: return nccl_.ncclAllGather(from, to, count, type, comm, stream);
      case Call::Kind::broadcast:
        return nccl_.ncclBroadcast(from, to, count, type, peer, comm, stream);
      case Call::Kind::send: return nccl_.ncclSend(from, count, type, peer, comm, stream);
      case Call::Kind::receive: return nccl_.ncclRecv(to, count, type, peer, comm, stream);
    }
    return ncclInvalidArgument;
  }

  [[nodiscard]] const char* describe(CUresult result) const {
    // The stub library cannot describe its own error.
    if (result == CUDA_ERROR_STUB_LIBRARY)
      return "libcuda.so.1 is the toolkit's stub, not a driver";
    const char* text = nullptr;
    return cuda_.cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "an unknown error";
  }

  Status from_cuda(CUresult result, const char* attempt) const {
    if (result == CUDA_SUCCESS) return {};
    if (result == CUDA_ERROR_NOT_READY) return {pending};
    return failure(failed, "CUDA cannot %s: %s (error %d)", attempt, describe(result), result);
  }

  [[nodiscard]] Status from_nccl(ncclResult_t result) const {
    if (result == ncclSuccess) return {};
    if (result == ncclInProgress) return {pending};
    const bool may_be_remote = result == ncclRemoteError || result == ncclSystemError;
    const char* const details = nccl_.ncclGetLastError(nullptr);
    return failure(may_be_remote ? remote_error : failed, "NCCL reports: %s%s%s",
                   nccl_.ncclGetErrorString(result), *details != '\0' ? ": " : "", details);
  }

  CudaTable cuda_;
  NcclTable nccl_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  CUfunction pack_ = nullptr;
  CUfunction log_ = nullptr;

  std::mutex mutex_;
  std::vector<CUdeviceptr> device_memory_;
  std::vector<void*> pinned_memory_;
  std::vector<CUstream> streams_;
  std::vector<CUevent> events_;
};

}  // namespace
}  // namespace roundel::cuda

extern "C" {

[[gnu::visibility("default")]] extern const int roundel_nccl_plugin_version = NCCL_VERSION_CODE;

[[gnu::visibility("default")]] roundel::cuda::Plugin* roundel_open_nccl_plugin() {
  return new (std::nothrow) roundel::cuda::CudaPlugin();
}
}
