#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "test/ops/cuda/mocks/calls.h"
#include "test/ops/cuda/mocks/device.h"
#include "test/ops/cuda/mocks/links.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name):
// nccl.h has chosen the names.
struct ncclComm {
  mock::Segment* segment = nullptr;
  int members = 0;
  int me = 0;
  int ordinal = 0;
  bool is_blocking = false;
  bool is_initialized = false;
  bool is_finalized = false;
  bool is_closed = false;
  /// A launch that returned ncclInProgress, and takes place during a later poll.
  std::function<void()> deferred;
  cudaStream_t stream = nullptr;
  int polls_left = 0;

  std::atomic<bool> in_call = false;
  std::atomic<bool> is_aborted = false;
  std::atomic<int> kernels = 0;
  /// The graph nodes that have captured it.
  std::atomic<int> nodes = 0;
  std::atomic<ncclResult_t> error = ncclSuccess;

  [[nodiscard]] mock::Link& link(int from, int to) const {
    return segment->links.at(static_cast<std::size_t>(from)).at(static_cast<std::size_t>(to));
  }
  [[nodiscard]] std::span<std::atomic<pid_t>> processes() const {
    return std::span(segment->processes).first(static_cast<std::size_t>(members));
  }
};

namespace mock {
namespace {

struct Library {
  std::mutex mutex;
  /// Never freed, so that a use after destruction is detected.
  std::deque<ncclComm> communicators;
  /// For each other process, the number of launches shared with it on any communicator, since the
  /// two last created a communicator together.
  std::map<pid_t, std::uint64_t> launches;
};

Library& library() {
  static Library& instance = *new Library();
  return instance;
}

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
};

thread_local Group group;

/// Checks a call on a communicator, and marks the communicator as in use until the call returns.
class CallGuard {
 public:
  explicit CallGuard(ncclComm* comm) : comm_(comm) {
    require(comm != nullptr && !comm->in_call.exchange(true), "two threads use a communicator");
    require(!comm->is_closed, "a communicator is used after its end");
    require(comm->ordinal == current_ordinal(), "a communicator is used on another GPU");
  }
  CallGuard(const CallGuard&) = delete;
  CallGuard& operator=(const CallGuard&) = delete;
  ~CallGuard() { comm_->in_call = false; }

 private:
  ncclComm* comm_;
};

void require_ready(const ncclComm& comm) {
  require(comm.is_initialized && !comm.deferred && !comm.is_finalized,
          "a communicator is used while it is in progress");
}

/// Returns false if the communicator is aborted first.
bool poll(const ncclComm& comm, const std::function<bool()>& ready) {
  while (!ready()) {
    if (comm.is_aborted) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return true;
}

/// A hash of what two members must agree on, or 0 if the calls involve only one of them.
std::uint64_t digest_of(std::span<const Call> calls, int me, int member) {
  std::uint64_t digest = 0;
  for (const Call& call : calls) {
    if (call.is_transfer()) {
      // Addition makes the digest independent of the order of a send and a receive.
      const bool goes_up = (call.kind == Call::Kind::send) == (me < member);
      if (call.peer == member) digest += (call.bytes() + 1) << (goes_up ? 32U : 0U);
      continue;
    }
    for (const auto part : {static_cast<std::size_t>(call.kind), call.count, std::size_t{call.type},
                            std::size_t{call.op}, static_cast<std::size_t>(call.peer)}) {
      digest = digest * 1'000'003 + part + 1;
    }
  }
  return digest;
}

struct JournalEntry {
  int member;
  std::uint64_t number;
};

std::vector<JournalEntry> write_journals(const ncclComm& comm, std::span<const Call> calls,
                                         bool is_replay) {
  const std::scoped_lock lock(library().mutex);
  std::vector<JournalEntry> entries;
  for (int member = 0; member < comm.members; ++member) {
    const std::uint64_t digest = digest_of(calls, comm.me, member);
    if (member == comm.me || digest == 0) continue;
    Link& link = comm.link(comm.me, member);
    const std::uint64_t order =
        library().launches[comm.processes()[static_cast<std::size_t>(member)]]++;
    // NCCL needs all ranks to capture a call, or none.
    link.journal.at(link.launches % link.journal.size()) =
        digest * 1'000'003 + 2 * order + (is_replay ? 1 : 0);
    entries.push_back({member, link.launches++});
  }
  return entries;
}

bool journals_agree(const ncclComm& comm, std::span<const JournalEntry> entries) {
  return std::ranges::all_of(entries, [&](const JournalEntry& entry) {
    const Link& ours = comm.link(comm.me, entry.member);
    const Link& theirs = comm.link(entry.member, comm.me);
    if (!poll(comm, [&] { return theirs.launches > entry.number; })) return false;
    const std::size_t index = entry.number % ours.journal.size();
    const bool agree = ours.journal.at(index) == theirs.journal.at(index);
    require(agree, "ranks launch different calls, or in different orders");
    return agree;
  });
}

void run_kernel(const ncclComm& comm, std::span<const Call> calls) {
  struct Traffic {
    std::vector<std::byte> out;
    std::vector<std::byte> in;
    std::span<const std::byte> unsent;
    std::span<std::byte> room;
  };
  std::map<int, Traffic> with;
  for (int member = 0; member < comm.members; ++member) {
    Traffic& traffic = with[member];
    for (const Call& call : calls) {
      const std::span sent = call.sent(comm.me, member);
      traffic.out.insert(traffic.out.end(), sent.begin(), sent.end());
      traffic.in.resize(traffic.in.size() + call.received(comm.me, member).size());
    }
    traffic.unsent = traffic.out;
    traffic.room = traffic.in;
  }
  const auto exchange = [&] {
    bool is_done = true;
    for (auto& [member, traffic] : with) {
      comm.link(comm.me, member).write(traffic.unsent);
      comm.link(member, comm.me).read(traffic.room);
      is_done &= traffic.unsent.empty() && traffic.room.empty();
    }
    return is_done;
  };
  if (!poll(comm, exchange)) return;
  for (const auto& [member, traffic] : with) {
    const std::byte* next = traffic.in.data();
    for (const Call& call : calls) {
      call.deliver(comm.me, member, next);
      next += call.received(comm.me, member).size();
    }
  }
}

void launch(ncclComm& comm, cudaStream_t stream, const std::vector<Call>& calls,
            bool is_replay = false) {
  std::vector<Access> accesses;
  for (const Call& call : calls) {
    for (int member = 0; member < comm.members; ++member) {
      const std::span sent = call.sent(comm.me, member);
      const std::span received = call.received(comm.me, member);
      if (!sent.empty()) accesses.push_back({sent.data(), sent.size(), false});
      if (!received.empty()) accesses.push_back({received.data(), received.size(), true});
    }
  }
  ++comm.nodes;
  const std::shared_ptr<ncclComm> held(&comm, [](ncclComm* released) { --released->nodes; });
  if (capture(stream, accesses,
              [=](CUstream on) { launch(*held, on, calls, /*is_replay=*/true); })) {
    return;
  }
  if (comm.is_aborted) return;
  ++comm.kernels;
  const Fault fault = mock_controls.fault;
  enqueue(stream, accesses,
          [&comm, calls, fault, entries = write_journals(comm, calls, is_replay)] {
            if (fault == Fault::network_fails) comm.error = ncclSystemError;
            if (fault >= Fault::kernel_hangs) {
              poll(comm, [] { return false; });
            } else if (!comm.is_aborted && journals_agree(comm, entries)) {
              run_kernel(comm, calls);
            }
            --comm.kernels;
          });
}

/// As in NCCL, this waits for the communicator's kernels, even those that have not started, and
/// for the graphs that have captured it.
void close(ncclComm& comm) {
  while (comm.kernels > 0 || comm.nodes > 0 || mock_controls.fault == Fault::abort_hangs) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  ::munmap(comm.segment, sizeof(Segment));
  --mock_controls.communicators_open;
}

/// Buffers may overlap only in the layout that NCCL defines as in place.
void require_in_place_or_apart(const Call& call, const ncclComm& comm) {
  const std::span from = call.sent(comm.me, comm.me);
  const std::span to = call.received(comm.me, comm.me);
  if (from.empty() || to.empty() || from.data() == to.data()) return;
  const auto apart = [](std::span<const std::byte> a, std::span<const std::byte> b) {
    return a.data() + a.size() <= b.data() || b.data() + b.size() <= a.data();
  };
  for (int member = 0; member < comm.members; ++member) {
    require(apart(from, call.received(comm.me, member)) && apart(to, call.sent(comm.me, member)),
            "buffers overlap, but are not in place");
  }
}

ncclResult_t add(const Call& call, ncclComm* comm, cudaStream_t stream) {
  if (call.type > ncclBfloat16 || call.op >= ncclAvg || call.peer >= comm->members) {
    return ncclInvalidArgument;
  }
  ncclGroupStart();
  {
    const CallGuard guard(comm);
    require_ready(*comm);
    require_in_place_or_apart(call, *comm);
    require(group.calls.empty() || group.comm == comm, "a group mixes communicators");
    group.comm = comm;
    group.stream = stream;
    group.calls.push_back(call);
  }
  return ncclGroupEnd();
}

}  // namespace
}  // namespace mock

using namespace mock;

ncclResult_t ncclGetVersion(int* version) {
  *version =
      mock_controls.nccl_version != 0 ? mock_controls.nccl_version.load() : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "a system error" : "an error";
}

const char* ncclGetLastError(ncclComm_t) {
  return "it was injected";
}

/// The id is the /proc path of an anonymous file, so nothing is left on disk.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int file = ::memfd_create("mock", MFD_CLOEXEC);
  if (file < 0 || ::ftruncate(file, sizeof(Segment)) != 0) return ncclSystemError;
  *id = {};
  const std::string path = "/proc/" + std::to_string(::getpid()) + "/fd/" + std::to_string(file);
  path.copy(id->internal, path.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int members, ncclUniqueId id, int me,
                                    ncclConfig_t* config) {
  int version = 0;
  ncclGetVersion(&version);
  require(config->blocking == 1 || version >= NCCL_VERSION(2, 27, 0),
          "an old NCCL gets a nonblocking communicator");
  const int file = ::open(id.internal, O_RDWR | O_CLOEXEC);
  void* const memory =
      ::mmap(nullptr, sizeof(Segment), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  ::close(file);
  if (memory == MAP_FAILED) return ncclSystemError;

  std::unique_lock lock(library().mutex);
  ncclComm& comm = library().communicators.emplace_back();
  lock.unlock();
  comm.is_blocking = config->blocking == 1;
  comm.segment = static_cast<Segment*>(memory);
  comm.members = members;
  comm.me = me;
  comm.ordinal = current_ordinal();
  if (mock_controls.fault == Fault::init_fails) {
    comm.error = ncclInternalError;
  } else if (mock_controls.fault != Fault::init_hangs) {
    const pid_t before =
        comm.segment->processes.at(static_cast<std::size_t>(me)).exchange(::getpid());
    require(before == 0, "a unique id is used again");
  }
  ++mock_controls.communicators_created;
  ++mock_controls.communicators_open;
  *made = &comm;
  ncclResult_t state = ncclInProgress;
  // A blocking call ignores everything but its peers. Here it also ends once a hang is cleared.
  const bool hangs = mock_controls.fault == Fault::init_hangs;
  while (comm.is_blocking && state == ncclInProgress) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (hangs && mock_controls.fault != Fault::init_hangs) return ncclSystemError;
    ncclCommGetAsyncError(&comm, &state);
  }
  return state;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const CallGuard guard(comm);
  if (!comm->is_initialized && std::ranges::all_of(comm->processes(), std::identity())) {
    const std::scoped_lock lock(library().mutex);
    for (const pid_t process : comm->processes()) library().launches[process] = 0;
    comm->is_initialized = true;
  }
  if (comm->deferred && --comm->polls_left == 0) std::exchange(comm->deferred, nullptr)();
  *state = comm->error;
  if (*state != ncclSuccess) return ncclSuccess;
  if (comm->kernels > 0 && std::ranges::any_of(comm->segment->has_aborted, std::identity())) {
    *state = ncclRemoteError;
  } else if (!comm->is_initialized || comm->deferred || (comm->is_finalized && comm->nodes > 0)) {
    *state = ncclInProgress;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const CallGuard guard(comm);
  require_ready(*comm);
  comm->is_finalized = true;
  if (comm->is_blocking) return ncclSuccess;
  comm->deferred = [] {};
  comm->polls_left = 2;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const CallGuard guard(comm);
  require(comm->is_finalized && !comm->deferred && comm->kernels == 0,
          "a communicator is destroyed before it is quiet");
  comm->is_closed = true;
  close(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const CallGuard guard(comm);
    if (comm->deferred) reserve(comm->stream, false);
    // Peers see a remote error only if their kernels may be waiting for this member.
    if (comm->kernels > 0 || comm->deferred) {
      comm->segment->has_aborted.at(static_cast<std::size_t>(comm->me)) = true;
    }
    comm->is_closed = true;
    comm->is_aborted = true;
  }
  close(*comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group.depth > 0, "a group is ended twice");
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.calls.empty()) return ncclSuccess;
  if (mock_controls.fault == Fault::launch_fails) return ncclUnhandledCudaError;

  if (mock_controls.fault == Fault::launch_blocks) {
    require(ended.comm->is_blocking, "only a blocking communicator can block");
    poll(*ended.comm, [] { return false; });
    return ncclInternalError;
  }
  const CallGuard guard(ended.comm);
  // NCCL may launch at once or later, so alternate between the two.
  if (++mock_controls.nccl_launches % 2 == 0 || ended.comm->is_blocking) {
    launch(*ended.comm, ended.stream, ended.calls);
    return ncclSuccess;
  }
  reserve(ended.stream, true);
  ended.comm->stream = ended.stream;
  ended.comm->polls_left = 3;
  ended.comm->deferred = [ended] {
    reserve(ended.stream, false);
    launch(*ended.comm, ended.stream, ended.calls);
  };
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::allreduce, from, to, count, type, op, 0}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::reducescatter, from, to, count, type, op, 0}, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::reduce, from, to, count, type, op, root}, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::allgather, from, to, count, type, ncclSum, 0}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::broadcast, from, to, count, type, ncclSum, root}, comm, stream);
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add({Call::Kind::send, from, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Call::Kind::receive, nullptr, to, count, type, ncclSum, peer}, comm, stream);
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
