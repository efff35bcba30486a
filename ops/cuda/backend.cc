#include "ops/cuda/backend.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "ops/cuda/collectives.h"

namespace roundel {
namespace {

/// Holds a batch that is as large as the default fusion threshold lets it be.
constexpr std::size_t kGpuStagingBytes = std::size_t{128} << 20;

/// For the calls that clean up, and would wait for a frozen rank without end.
constexpr Duration kTimeToCleanUp = std::chrono::seconds(5);

Duration cleanup_patience(const Settings& settings) {
  return std::min(settings.nccl_timeout.value_or(kTimeToCleanUp), kTimeToCleanUp);
}

std::size_t gpu_staging_bytes(const Settings& settings, Rank ranks) {
  if (settings.staging_bytes == 0) return kGpuStagingBytes;
  // An alltoall cuts it into two slots for each rank.
  return std::max(settings.staging_bytes / kCacheLine, 2 * static_cast<std::size_t>(ranks)) *
         kCacheLine;
}

/// A kernel that strays ends the context, and with it the program's own work.
void check_reachable(const cuda::Gpu& gpu, const TensorView& view, DType dtype) {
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

struct CudaBackend::Session {
  Session(const CudaBackend& transport, int ordinal, Duration patience, Log log)
      : gpu(std::make_shared<cuda::Gpu>(
            ordinal, gpu_staging_bytes(transport.settings_, transport.topology_.size()))),
        communicators(gpu, transport.topology_, patience, log),
        watcher(*gpu, communicators, transport.topology_, transport.interrupted_,
                {.deadline = transport.settings_.nccl_timeout, .patience = patience, .log = log},
                transport.callbacks_) {}

  /// Shared with the threads that are given up on.
  std::shared_ptr<cuda::Gpu> gpu;
  cuda::Communicators communicators;
  cuda::Watcher watcher;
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
  if (!owner_) return;
  std::shared_ptr<cuda::Gpu> gpu = owner_->gpu;
  owner_.reset();
  // Freeing memory waits for the device, which may be stuck.
  finishes_within(cleanup_patience(settings_), [gpu = std::move(gpu)]() mutable { gpu.reset(); });
}

void CudaBackend::admit(Work& work) {
  cuda::Gpu& gpu = *open(work.gpu.ordinal).gpu;
  if (work.gpu.ordinal != gpu.ordinal()) {
    throw invalid_argument("its tensors are on GPU ", work.gpu.ordinal, ", but this rank uses GPU ",
                           gpu.ordinal(), ", where its first were. A rank has one GPU");
  }
  const std::vector<TensorType>& types = work.descriptor->tensors;
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i].bytes() == 0) continue;
    check_reachable(gpu, work.inputs[i], types[i].dtype);
    // The share of a reducescatter may be empty, and then has no address.
    if (i < work.outputs.size() && work.outputs[i].run() != 0 &&
        work.outputs[i] != work.inputs[i]) {
      check_reachable(gpu, work.outputs[i], types[i].dtype);
    }
  }
  auto* const stream = static_cast<cuda::Stream>(work.gpu.stream);
  if (gpu.plugin().is_capturing(stream)) {
    throw invalid_argument("its stream is being captured, and a CUDA graph cannot hold it");
  }
  work.gpu.ready = gpu.record(stream);
}

void CudaBackend::order_after(const Work& work, void* stream) {
  const cuda::Gpu& gpu = *session_.load()->gpu;
  gpu.order(static_cast<cuda::Stream>(stream), work.gpu.done);
  if (stream != work.gpu.stream)
    gpu.order(static_cast<cuda::Stream>(work.gpu.stream), work.gpu.done);
}

void CudaBackend::interrupt() {
  interrupted_ = true;
  if (Session* const session = session_) session->watcher.wake();
}

void CudaBackend::await_idle(const WaitCallback& on_wait) {
  if (Session* const session = session_) session->watcher.await_idle(on_wait);
}

bool CudaBackend::launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
                         const WaitCallback& on_wait) {
  Session& session = *session_;
  const CollectiveContext context(fabric_, set, batch.joined, rank_, on_wait);
  const cuda::LaunchContext launch_context{batch, works, context, on_wait, interrupted_, spin_};
  session.watcher.begin(launch_context);
  cuda::Event done;
  try {
    enqueue(session, launch_context);
    done = session.gpu->record(session.gpu->stream());
    for (Work* work : works) work->gpu.done = done;
  } catch (...) {
    const Error error = current_error();
    if (error.code() == ErrorCode::mismatch) {
      for (Work* work : works) work->failure = error;
    } else {
      session.watcher.report(error);
    }
  }
  session.watcher.seal(done);
  return done != nullptr;
}

void CudaBackend::flush(const WaitCallback& on_wait) {
  if (session_ == nullptr) return;
  await_idle(on_wait);
  if (interrupted_) throw Error(ErrorCode::aborted, "the transfer was interrupted");
}

void CudaBackend::forget(std::span<const Rank> members, const WaitCallback& on_wait) {
  await_idle(on_wait);
  if (Session* const session = session_) session->communicators.close(members);
}

void CudaBackend::close() {
  if (Session* const session = session_) session->communicators.close_all();
}

CudaBackend::Session& CudaBackend::open(int ordinal) {
  if (Session* const session = session_) return *session;
  const std::scoped_lock lock(opening_);
  if (!owner_) {
    owner_ = std::make_unique<Session>(*this, ordinal, cleanup_patience(settings_),
                                       Log(settings_.log, rank_));
    session_ = owner_.get();
  }
  return *owner_;
}

void CudaBackend::enqueue(Session& session, const cuda::LaunchContext& launch_context) {
  cuda::Gpu& gpu = *session.gpu;
  const cuda::SharedCommunicator communicator = session.communicators.find(launch_context);
  cuda::Collective collective(launch_context, gpu, [&](std::span<const cuda::Call> calls) {
    session.communicators.enqueue(launch_context, *communicator, calls);
  });
  for (Work* work : launch_context.works) {
    gpu.order(gpu.stream(), std::exchange(work->gpu.ready, nullptr));
    // A caching allocator hands out memory that what is on the stream by now may still be using.
    if (work->allocate)
      gpu.order(gpu.stream(), gpu.record(static_cast<cuda::Stream>(work->gpu.stream)));
  }
  session.watcher.start(communicator, gpu.record(gpu.stream()));
  collective.run();
}

}  // namespace roundel
