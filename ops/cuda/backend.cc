#include "ops/cuda/backend.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "ops/cuda/collectives.h"

namespace roundel {
namespace {

/// Large enough for a batch at the default fusion threshold.
constexpr std::size_t kGpuStagingBytes = std::size_t{128} << 20;

/// Bounds the cleanup calls, which would otherwise wait forever for a frozen rank.
constexpr Duration kMaxCleanupTimeout = std::chrono::seconds(5);

Duration cleanup_timeout_of(const Settings& settings) {
  return std::min(settings.nccl_timeout.value_or(kMaxCleanupTimeout), kMaxCleanupTimeout);
}

std::size_t gpu_staging_bytes(const Settings& settings, Rank ranks) {
  return settings.staging_bytes == 0 ? kGpuStagingBytes
                                     : fit_capacity(settings.staging_bytes, ranks);
}

/// Validates a pointer up front: an illegal access breaks the application's whole CUDA context.
void validate_pointer(const cuda::Gpu& gpu, const TensorView& view, DType dtype) {
  const std::size_t alignment = size_of(dtype) / (is_complex(dtype) ? 2 : 1);
  if (view.alignment_bits() % alignment != 0) {
    throw invalid_argument("the address and strides of a ", dtype,
                           " tensor on a GPU must be multiples of ", alignment);
  }
  const int ordinal = gpu.plugin().ordinal_of(view.data());
  if (ordinal == gpu.ordinal()) return;
  throw invalid_argument("a tensor is said to be on GPU ", gpu.ordinal(), ", but its memory is ",
                         ordinal < 0 ? "not CUDA's" : concat("on GPU ", ordinal));
}

}  // namespace

struct CudaBackend::DeviceState {
  DeviceState(const CudaBackend& backend, int ordinal, Duration cleanup_timeout, Log log)
      : gpu(std::make_shared<cuda::Gpu>(
            ordinal, gpu_staging_bytes(backend.settings_, backend.topology_.size()))),
        communicators(gpu, backend.topology_, cleanup_timeout, log),
        watchdog(*gpu, communicators, backend.topology_, backend.interrupted_,
                 {backend.settings_.nccl_timeout, cleanup_timeout, log}, backend.callbacks_) {}

  /// Shared with cleanup threads, which may keep running after their timeout.
  std::shared_ptr<cuda::Gpu> gpu;
  cuda::Communicators communicators;
  cuda::Watchdog watchdog;
};

CudaBackend::CudaBackend(Rank rank, const Topology& topology, const Settings& settings,
                         const Fabric& fabric, Duration spin, Callbacks callbacks)
    : rank_(rank),
      topology_(topology),
      settings_(settings),
      fabric_(fabric),
      spin_(spin),
      callbacks_(std::move(callbacks)) {}

CudaBackend::~CudaBackend() {
  if (!owned_state_) return;
  std::shared_ptr<cuda::Gpu> gpu = owned_state_->gpu;
  owned_state_.reset();
  // Freeing memory synchronizes with the device, which may be stuck.
  finishes_within(cleanup_timeout_of(settings_), [gpu = std::move(gpu)]() mutable { gpu.reset(); });
}

void CudaBackend::prepare(Work& work) {
  cuda::Gpu& gpu = *open(work.gpu.ordinal).gpu;
  if (work.gpu.ordinal != gpu.ordinal()) {
    throw invalid_argument("its tensors are on GPU ", work.gpu.ordinal, ", but this rank uses GPU ",
                           gpu.ordinal(), ", where its first were. A rank has one GPU");
  }
  const std::vector<TensorType>& types = work.descriptor->tensors;
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i].bytes() == 0) continue;
    validate_pointer(gpu, work.inputs[i], types[i].dtype);
    // A reducescatter's output may be empty, and then has no address.
    if (i < work.outputs.size() && work.outputs[i].run() != 0 &&
        work.outputs[i] != work.inputs[i]) {
      validate_pointer(gpu, work.outputs[i], types[i].dtype);
    }
  }
  auto* const stream = static_cast<cuda::Stream>(work.gpu.stream);
  if (gpu.plugin().is_capturing(stream)) {
    throw invalid_argument("its stream is being captured, and a CUDA graph cannot hold it");
  }
  work.gpu.ready = gpu.record(stream);
}

void CudaBackend::make_stream_wait(const Work& work, void* stream) {
  const cuda::Gpu& gpu = *state_.load()->gpu;
  gpu.wait_event(static_cast<cuda::Stream>(stream), work.gpu.done);
  if (stream != work.gpu.stream)
    gpu.wait_event(static_cast<cuda::Stream>(work.gpu.stream), work.gpu.done);
}

void CudaBackend::interrupt() {
  interrupted_ = true;
  if (DeviceState* const state = state_) state->watchdog.wake();
}

void CudaBackend::await_idle(const WaitCallback& on_wait) {
  if (DeviceState* const state = state_) state->watchdog.await_idle(on_wait);
}

bool CudaBackend::launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
                         const WaitCallback& on_wait) {
  DeviceState& state = *state_;
  const CollectiveContext context(fabric_, set, batch.joined, rank_, on_wait);
  const cuda::LaunchContext launch{batch, works, context, on_wait, interrupted_, spin_};
  state.watchdog.begin_launch(launch);
  cuda::Event done;
  try {
    enqueue(state, launch);
    done = state.gpu->record(state.gpu->stream());
    for (Work* work : works) work->gpu.done = done;
  } catch (...) {
    const Error error = current_error();
    if (error.code() == ErrorCode::mismatch) {
      for (Work* work : works) work->failure = error;
    } else {
      state.watchdog.report(error);
    }
  }
  state.watchdog.end_launch(done);
  return done != nullptr;
}

void CudaBackend::flush(const WaitCallback& on_wait) {
  if (state_ == nullptr) return;
  await_idle(on_wait);
  if (interrupted_) throw Error(ErrorCode::aborted, "the transfer was interrupted");
}

void CudaBackend::close_set(std::span<const Rank> members, const WaitCallback& on_wait) {
  await_idle(on_wait);
  if (DeviceState* const state = state_) state->communicators.close(members);
}

void CudaBackend::close() {
  if (DeviceState* const state = state_) state->communicators.close_all();
}

CudaBackend::DeviceState& CudaBackend::open(int ordinal) {
  if (DeviceState* const state = state_) return *state;
  const std::scoped_lock lock(open_mutex_);
  if (!owned_state_) {
    owned_state_ = std::make_unique<DeviceState>(*this, ordinal, cleanup_timeout_of(settings_),
                                                 Log(settings_.log, rank_));
    state_ = owned_state_.get();
  }
  return *owned_state_;
}

void CudaBackend::enqueue(DeviceState& state, const cuda::LaunchContext& launch) {
  cuda::Gpu& gpu = *state.gpu;
  const cuda::SharedCommunicator communicator = state.communicators.get_or_create(launch);
  cuda::NcclCollective nccl(launch, gpu, [&](std::span<const cuda::Call> calls) {
    state.communicators.enqueue(launch, *communicator, calls);
  });
  for (Work* work : launch.works) {
    gpu.wait_event(gpu.stream(), std::exchange(work->gpu.ready, nullptr));
    // A caching allocator may return memory that earlier work on the caller's stream still uses.
    if (work->allocate)
      gpu.wait_event(gpu.stream(), gpu.record(static_cast<cuda::Stream>(work->gpu.stream)));
  }
  state.watchdog.set_started(communicator, gpu.record(gpu.stream()));
  nccl.run();
}

}  // namespace roundel
