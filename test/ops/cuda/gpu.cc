#include "test/ops/cuda/gpu.h"

#include <stdexcept>

namespace roundel {
namespace {

void check_cuda(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

}  // namespace

void TestGpu::install() {
  static TestGpu gpu;
  void* const library = ::dlopen(cuda::kCudaLibrary, RTLD_NOW);
  if (library == nullptr || gpu.cuda.resolve(library) != nullptr) {
    throw std::runtime_error("TEST_DEVICE is cuda, but there is no driver");
  }
  gpu.mocks = static_cast<mock::Controls*>(::dlsym(library, mock::kControls));
  int count = 0;
  check_cuda(gpu.cuda.cuInit(0));
  check_cuda(gpu.cuda.cuDeviceGetCount(&count));
  // NOLINTBEGIN(concurrency-mt-unsafe)
  const char* const rank = std::getenv("ROUNDEL_RANK");
  const char* const size = std::getenv("ROUNDEL_SIZE");
  if (rank != nullptr && size != nullptr) {
    gpu.index = std::stoi(rank) % count;
    // With different host ids, NCCL lets ranks share a GPU.
    if (std::stoi(size) > count) ::setenv("NCCL_HOSTID", rank, 1);
  }
  // NOLINTEND(concurrency-mt-unsafe)
  check_cuda(gpu.cuda.cuDevicePrimaryCtxRetain(&gpu.context_, gpu.index));
  check_cuda(gpu.cuda.cuCtxPushCurrent(gpu.context_));
  gpu.stream = gpu.new_stream();
  test_device = &gpu;
}

void* TestGpu::allocate(std::size_t bytes) {
  CUdeviceptr memory = 0;
  with_context([&] { check_cuda(cuda.cuMemAllocManaged(&memory, bytes, CU_MEM_ATTACH_GLOBAL)); });
  return std::bit_cast<void*>(memory);
}

void TestGpu::deallocate(void* memory) {
  with_context([&] { check_cuda(cuda.cuMemFree(std::bit_cast<CUdeviceptr>(memory))); });
}

void TestGpu::synchronize() {
  check_cuda(cuda.cuStreamSynchronize(static_cast<CUstream>(stream)));
}

void TestGpu::with_context(const std::function<void()>& calls) const {
  check_cuda(cuda.cuCtxPushCurrent(context_));
  calls();
  CUcontext popped = nullptr;
  check_cuda(cuda.cuCtxPopCurrent(&popped));
}

CUstream TestGpu::new_stream() const {
  CUstream made = nullptr;
  check_cuda(cuda.cuStreamCreateWithPriority(&made, CU_STREAM_NON_BLOCKING, 0));
  return made;
}

}  // namespace roundel
