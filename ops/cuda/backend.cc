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
void check_reachable(const nccl::Gpu& gpu, const TensorView& view, DType dtype) {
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

struct NcclPlane::Session {
  Session(const NcclPlane& plane, int ordinal, Duration patience, Log log)
      : gpu(std::make_shared<nccl::Gpu>(
            ordinal, gpu_staging_bytes(plane.settings_, plane.topology_.size()))),
        communicators(gpu, plane.topology_, patience, log),
        watcher(*gpu, communicators, plane.topology_, plane.interrupted_,
                {.deadline = plane.settings_.nccl_timeout, .patience = patience, .log = log},
                plane.callbacks_) {}

  /// Shared with the threads that are given up on.
  std::shared_ptr<nccl::Gpu> gpu;
  nccl::Communicators communicators;
  nccl::Watcher watcher;
};

NcclPlane::NcclPlane(Rank rank, const Topology& topology, const Settings& settings,
                     const Fabric& fabric, Duration spin, Callbacks callbacks)
    : rank_(rank),
      topology_(topology),
      settings_(settings),
      fabric_(fabric),
      spin_(spin),
      callbacks_(std::move(callbacks)) {}

NcclPlane::~NcclPlane() {
  if (!owner_) return;
  std::shared_ptr<nccl::Gpu> gpu = owner_->gpu;
  owner_.reset();
  // Freeing memory waits for the device, which may be stuck.
  finishes_within(cleanup_patience(settings_), [gpu = std::move(gpu)]() mutable { gpu.reset(); });
}

void NcclPlane::admit(Work& work) {
  nccl::Gpu& gpu = *open(work.gpu.ordinal).gpu;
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
  auto* const stream = static_cast<nccl::Stream>(work.gpu.stream);
  if (gpu.plugin().is_capturing(stream)) {
    throw invalid_argument("its stream is being captured, and a CUDA graph cannot hold it");
  }
  work.gpu.ready = gpu.record(stream);
}

void NcclPlane::order_after(const Work& work, void* stream) {
  const nccl::Gpu& gpu = *session_.load()->gpu;
  gpu.order(static_cast<nccl::Stream>(stream), work.gpu.done);
  if (stream != work.gpu.stream)
    gpu.order(static_cast<nccl::Stream>(work.gpu.stream), work.gpu.done);
}

void NcclPlane::interrupt() {
  interrupted_ = true;
  if (Session* const session = session_) session->watcher.wake();
}

void NcclPlane::await_idle(const Pulse& pulse) {
  if (Session* const session = session_) session->watcher.await_idle(pulse);
}

bool NcclPlane::launch(const Batch& batch, std::span<Work* const> works, const ProcessSet& set,
                       const Pulse& pulse) {
  Session& session = *session_;
  const League league(fabric_, set, batch.joined, rank_, pulse);
  const nccl::Mission mission{batch, works, league, pulse, interrupted_, spin_};
  session.watcher.begin(mission);
  nccl::Event done;
  try {
    enqueue(session, mission);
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

void NcclPlane::flush(const Pulse& pulse) {
  if (session_ == nullptr) return;
  await_idle(pulse);
  if (interrupted_) throw Error(ErrorCode::aborted, "the transfer was interrupted");
}

void NcclPlane::forget(std::span<const Rank> members, const Pulse& pulse) {
  await_idle(pulse);
  if (Session* const session = session_) session->communicators.close(members);
}

void NcclPlane::close() {
  if (Session* const session = session_) session->communicators.close_all();
}

NcclPlane::Session& NcclPlane::open(int ordinal) {
  if (Session* const session = session_) return *session;
  const std::scoped_lock lock(opening_);
  if (!owner_) {
    owner_ = std::make_unique<Session>(*this, ordinal, cleanup_patience(settings_),
                                       Log(settings_.log, rank_));
    session_ = owner_.get();
  }
  return *owner_;
}

void NcclPlane::enqueue(Session& session, const nccl::Mission& mission) {
  nccl::Gpu& gpu = *session.gpu;
  const nccl::SharedCommunicator communicator = session.communicators.find(mission);
  nccl::Collective collective(mission, gpu, [&](std::span<const nccl::Call> calls) {
    session.communicators.enqueue(mission, *communicator, calls);
  });
  for (Work* work : mission.works) {
    gpu.order(gpu.stream(), std::exchange(work->gpu.ready, nullptr));
    // A caching allocator hands out memory that what is on the stream by now may still be using.
    if (work->allocate)
      gpu.order(gpu.stream(), gpu.record(static_cast<nccl::Stream>(work->gpu.stream)));
  }
  session.watcher.start(communicator, gpu.record(gpu.stream()));
  collective.run();
}

}  // namespace roundel
