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
        scan_memory(std::make_shared<cuda::ScanMemory>(gpu)),
        communicators(gpu, backend.topology_, cleanup_timeout, log),
        watchdog(*gpu, communicators, backend.topology_, backend.interrupted_,
                 {backend.settings_.nccl_timeout, cleanup_timeout, log}, backend.callbacks_) {}

  /// Shared with cleanup threads, which may keep running after their timeout.
  std::shared_ptr<cuda::Gpu> gpu;
  std::shared_ptr<cuda::ScanMemory> scan_memory;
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
  run_detached("roundel-close", [gpu = std::move(gpu)]() mutable {
    gpu.reset();
  }).wait_for(cleanup_timeout_of(settings_));
}

bool CudaBackend::needs_host(const Descriptor& descriptor) {
  const auto runs_in_nccl = [&](const TensorType& type) {
    return cuda::to_nccl_reduction(type.dtype, descriptor.reduction, /*members=*/1).has_value();
  };
  return reduces(descriptor.kind) && !std::ranges::all_of(descriptor.tensors, runs_in_nccl);
}

void CudaBackend::prepare(Work& work) {
  cuda::Gpu& gpu = *validate(work).gpu;
  const Descriptor& descriptor = *work.descriptor;
  if (descriptor.is_plan && needs_host(descriptor)) {
    throw invalid_argument("NCCL cannot compute this ", descriptor.reduction.op,
                           ", so it cannot be a plan or part of a CUDA graph");
  }
  if (descriptor.is_plan) return;
  auto* const stream = static_cast<cuda::Stream>(work.gpu.stream);
  if (is_group(descriptor.set) && is_collective(descriptor.kind)) {
    if (const auto launcher = find_plan_launcher(descriptor.set))
      launcher->make_stream_wait(stream);
  }
  work.gpu.ready = gpu.record(stream);
}

bool CudaBackend::is_capturing(const GpuWork& work) {
  return open(work.ordinal).gpu->plugin().capture_id(static_cast<cuda::Stream>(work.stream)) != 0;
}

cuda::SharedPlanLauncher CudaBackend::find_plan_launcher(SetId set) {
  const std::vector<cuda::SharedPlanLauncher> all = plan_launchers();
  const auto found = std::ranges::find(all, set, &cuda::PlanLauncher::set);
  return found != all.end() ? *found : nullptr;
}

void CudaBackend::launch_plan(cuda::PlanLauncher& launcher, PlanId plan, Work& work,
                              std::optional<OperationId> id) {
  DeviceState& state = validate(work);
  auto* const stream = static_cast<cuda::Stream>(work.gpu.stream);
  work.gpu.is_captured = is_capturing(work.gpu);
  if (!work.gpu.is_captured) {
    // Kernels of two communicators can deadlock if ranks start them in different orders.
    for (const cuda::Event& event : state.watchdog.unfinished(launcher.set()))
      state.gpu->wait_event(stream, event);
  }
  try {
    work.gpu.done = launcher.launch(plan, work, stream);
  } catch (const Error& error) {
    // Part of the launch may be on the stream, unless it only went into a graph.
    if (!work.gpu.is_captured) state.watchdog.report(error);
    throw;
  }
  if (id) state.watchdog.track_plan(*id, work, launcher.communicator());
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
  DeviceState* const state = state_;
  if (state == nullptr) return;
  for (Stopwatch watch; !are_plans_idle(); on_wait()) {
    std::this_thread::sleep_for(cuda::poll_interval(watch.elapsed()));
  }
  state->watchdog.await_idle(on_wait);
}

bool CudaBackend::has_plans() {
  return !plan_launchers().empty();
}

bool CudaBackend::are_plans_idle() try {
  return interrupted_ || std::ranges::all_of(plan_launchers(), &cuda::PlanLauncher::is_idle);
} catch (const Error& error) {
  state_.load()->watchdog.report(error);
  return true;
}

std::optional<GpuProgress> CudaBackend::take_progress() {
  const DeviceState* const state = state_;
  if (state == nullptr || interrupted_) return std::nullopt;
  GpuProgress progress{.is_stuck = state->watchdog.is_stuck()};
  for (const cuda::SharedPlanLauncher& launcher : plan_launchers()) {
    if (auto log = launcher->take_log()) progress.logs.push_back(std::move(*log));
  }
  const bool was_stuck = std::exchange(reported_stuck_, progress.is_stuck);
  if (was_stuck == progress.is_stuck && progress.logs.empty()) return std::nullopt;
  return progress;
}

void* CudaBackend::gradient_stream(SetId set, int ordinal) {
  return open(ordinal).gpu->gradient_stream(set);
}

void CudaBackend::order_streams(void* earlier, void* stream) {
  cuda::Gpu& gpu = *state_.load()->gpu;
  gpu.wait_event(static_cast<cuda::Stream>(stream), gpu.record(static_cast<cuda::Stream>(earlier)));
}

void CudaBackend::copy(std::byte* to, const std::byte* from, std::size_t bytes,
                       const GpuWork& where) {
  cuda::Plugin& plugin = open_own(where.ordinal).gpu->plugin();
  if (is_capturing(where)) throw invalid_argument("a CUDA graph cannot wait for a copy");
  cuda::check(plugin.copy(to, from, bytes, static_cast<cuda::Stream>(where.stream)));
}

std::unique_ptr<cuda::Scan> CudaBackend::begin_scan(int ordinal, void* stream) {
  return std::make_unique<cuda::Scan>(open_own(ordinal).scan_memory,
                                      static_cast<cuda::Stream>(stream));
}

void CudaBackend::validate(int ordinal, const TensorView& view, DType dtype) {
  if (view.run() != 0) validate_pointer(*open_own(ordinal).gpu, view, dtype);
}

bool CudaBackend::launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
                         const WaitCallback& on_wait) {
  DeviceState& state = *state_;
  const CollectiveContext context(fabric_, set, batch.joined, rank_, on_wait);
  const cuda::LaunchContext launch{batch, works, context, on_wait, interrupted_, spin_};
  state.watchdog.begin_launch(launch);
  if (!works.front()->descriptor->is_plan) launch_count_ += works.size();
  cuda::Event done;
  try {
    done = works.front()->descriptor->is_plan ? create_plan(state, launch) : enqueue(state, launch);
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

void CudaBackend::close_set(const ProcessSet& set, const WaitCallback& on_wait) {
  await_idle(on_wait);
  if (DeviceState* const state = state_) state->communicators.close(set);
}

void CudaBackend::forbid_plans() {
  if (DeviceState* const state = state_) state->watchdog.forbid_plans();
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

CudaBackend::DeviceState& CudaBackend::open_own(int ordinal) {
  DeviceState& state = open(ordinal);
  if (ordinal == state.gpu->ordinal()) return state;
  throw invalid_argument("its tensors are on GPU ", ordinal, ", but this rank uses GPU ",
                         state.gpu->ordinal(), ", where its first were. A rank has one GPU");
}

CudaBackend::DeviceState& CudaBackend::validate(const Work& work) {
  DeviceState& state = open_own(work.gpu.ordinal);
  const cuda::Gpu& gpu = *state.gpu;
  if (work.descriptor->is_plan) return state;
  const std::vector<TensorType>& types = work.descriptor->tensors;
  // Each tensor has as many of the views. One without elements has no address.
  const auto validate_all = [&](const auto& views) {
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (views[i].run() != 0)
        validate_pointer(gpu, views[i], types[i * types.size() / views.size()].dtype);
    }
  };
  validate_all(work.inputs);
  if (work.outputs != work.inputs) validate_all(work.outputs);
  validate_all(work.input_parts);
  validate_all(work.output_parts);
  return state;
}

std::vector<cuda::SharedPlanLauncher> CudaBackend::plan_launchers() {
  DeviceState* const state = state_;
  if (state == nullptr) return {};
  return state->communicators.plan_launchers();
}

cuda::Event CudaBackend::enqueue(DeviceState& state, const cuda::LaunchContext& launch) {
  cuda::Gpu& gpu = *state.gpu;
  const cuda::SharedCommunicator communicator = state.communicators.get_or_create(launch);
  cuda::Stream stream = communicator->workspace().stream;
  cuda::NcclCollective nccl(launch, *communicator, communicator->workspace());
  for (Work* work : launch.works) {
    gpu.wait_event(stream, std::exchange(work->gpu.ready, nullptr));
    // A caching allocator may return memory that earlier work on its stream still uses.
    if (work->allocate) {
      gpu.wait_event(stream, gpu.record(static_cast<cuda::Stream>(work->gpu.allocation_stream)));
    }
  }
  state.watchdog.set_started(communicator, gpu.record(stream));
  nccl.run();
  return gpu.record(stream);
}

/// Runs the plan once without tensors. NCCL connects to its peers at the first call of each kind
/// and size, and a launch must not wait for that.
cuda::Event CudaBackend::create_plan(DeviceState& state, const cuda::LaunchContext& launch) {
  const cuda::SharedPlanLauncher launcher = state.communicators.get_or_create_plan_launcher(launch);
  cuda::Stream stream = launcher->communicator()->workspace().stream;
  for (const cuda::Event& event : state.watchdog.unfinished(launcher->set()))
    state.gpu->wait_event(stream, event);
  state.watchdog.set_started(launcher->communicator(), state.gpu->record(stream));
  return launcher->launch(static_cast<PlanId>(launch.batch.number), *launch.works.front(), stream);
}

}  // namespace roundel
