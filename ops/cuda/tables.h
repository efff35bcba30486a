#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <nccl.h>

// The CUDA driver and NCCL functions that Roundel calls. They are resolved at run time, so one
// wheel works with or without these libraries, and uses the NCCL that the framework has loaded.
//
// The entries take both their types and their symbol names from the real headers, because cuda.h
// renames functions that have changed (cuMemAlloc is cuMemAlloc_v2).

#define ROUNDEL_CUDA_FUNCTIONS(X)      \
  X(cuCtxGetDevice)                    \
  X(cuCtxGetStreamPriorityRange)       \
  X(cuCtxPopCurrent)                   \
  X(cuCtxPushCurrent)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetUuid)                   \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventQuery)                      \
  X(cuEventRecord)                     \
  X(cuGetErrorString)                  \
  X(cuGraphRetainUserObject)           \
  X(cuInit)                            \
  X(cuLaunchKernel)                    \
  X(cuMemAlloc)                        \
  X(cuMemAllocHost)                    \
  X(cuMemFree)                         \
  X(cuMemFreeHost)                     \
  X(cuMemcpyAsync)                     \
  X(cuModuleGetFunction)               \
  X(cuModuleLoadData)                  \
  X(cuModuleUnload)                    \
  X(cuPointerGetAttribute)             \
  X(cuStreamCreateWithPriority)        \
  X(cuStreamDestroy)                   \
  X(cuStreamGetCaptureInfo)            \
  X(cuStreamGetCtx)                    \
  X(cuStreamQuery)                     \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate)

#define ROUNDEL_NCCL_FUNCTIONS(X) \
  X(ncclAllGather)                \
  X(ncclAllReduce)                \
  X(ncclBroadcast)                \
  X(ncclCommAbort)                \
  X(ncclCommDestroy)              \
  X(ncclCommFinalize)             \
  X(ncclCommGetAsyncError)        \
  X(ncclCommInitRankConfig)       \
  X(ncclGetErrorString)           \
  X(ncclGetLastError)             \
  X(ncclGetUniqueId)              \
  X(ncclGetVersion)               \
  X(ncclGroupEnd)                 \
  X(ncclGroupStart)               \
  X(ncclRecv)                     \
  X(ncclReduce)                   \
  X(ncclReduceScatter)            \
  X(ncclSend)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define ROUNDEL_QUOTED(symbol) #symbol
#define ROUNDEL_ENTRY(function) decltype(&::function) function = nullptr;
#define ROUNDEL_RESOLVE(function) resolver(function, ROUNDEL_QUOTED(function));

/// Defines a struct of function pointers. Its `resolve` returns a missing symbol's name, or null.
#define ROUNDEL_TABLE(Name, FUNCTIONS)             \
  struct Name {                                    \
    FUNCTIONS(ROUNDEL_ENTRY)                       \
    const char* resolve(void* library) {           \
      ::roundel::cuda::Resolver resolver{library}; \
      FUNCTIONS(ROUNDEL_RESOLVE)                   \
      return resolver.missing;                     \
    }                                              \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace roundel::cuda {

struct Resolver {
  void* library;
  const char* missing = nullptr;

  template <typename Function>
  void operator()(Function*& entry, const char* symbol) {
    entry = reinterpret_cast<Function*>(::dlsym(library, symbol));
    if (entry == nullptr) missing = symbol;
  }
};

ROUNDEL_TABLE(CudaTable, ROUNDEL_CUDA_FUNCTIONS);
ROUNDEL_TABLE(NcclTable, ROUNDEL_NCCL_FUNCTIONS);

inline constexpr const char* kCudaLibrary = "libcuda.so.1";
inline constexpr const char* kNcclLibrary = "libnccl.so.2";

}  // namespace roundel::cuda
