#include "bindings/c/process.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "base/thread.h"
#include "runtime/init/mpi_start.h"

namespace roundel {
namespace {

/// Ranks usually leave together. Waiting this long lets them finish the agreed operations even if
/// rank 0's process then ends without running its exit handlers.
constexpr Duration kTimeToLeaveTogether = std::chrono::seconds(1);

Error fork_error() {
  return {ErrorCode::not_initialized,
          "this process is a fork of a rank, not a rank; only its parent can use Roundel"};
}

}  // namespace

/// Serializes init and shutdown between threads, and refuses a nested call from a signal handler.
class Process::Transition : NonMovable {
 public:
  explicit Transition(Process& process) : process_(process), lock_(process.transition_mutex_) {
    if (process_.in_transition_.exchange(true)) {
      throw invalid_argument("init or shutdown was called from within init or shutdown");
    }
  }
  ~Transition() { process_.in_transition_ = false; }

 private:
  Process& process_;
  std::scoped_lock<std::recursive_mutex> lock_;
};

Process& Process::instance() {
  static Process& process = *new Process();
  return process;
}

Process::Process() {
  ::pthread_atfork([] { instance().engine_mutex_.lock(); },
                   [] { instance().engine_mutex_.unlock(); },
                   [] { instance().after_fork_in_child(); });
  ::on_exit([](int status, void* self) { static_cast<Process*>(self)->at_exit(status); }, this);
}

void Process::init(const InitOptions& options) {
  if (is_fork_) throw fork_error();
  if (!in_transition_ && find_engine()) return;
  const Transition transition(*this);
  if (find_engine()) return;
  try {
    const Environment environment = Environment::current();
    // An elastic launcher has evicted the ranks that have not left, and they may be unreachable.
    is_retired_job_over_ = retirement_.valid() && net::LaunchInfo::from(environment).cancel_fd >= 0;
    await_retired(start_timeout_, options.interrupted);
    is_retired_job_over_ = false;
    Job job = join_job(environment, options, process_state_);
    time_to_stop_mpi_ = job.settings.stall_deadline;
    start_timeout_ = job.settings.start_timeout;
    auto engine = std::make_shared<Engine>(std::move(job), process_state_.first_id, options);
    may_stop_mpi_ = true;
    const std::scoped_lock lock(engine_mutex_);
    engine_ = std::move(engine);
  } catch (...) {
    const Error error = current_error();
    // All ranks refuse bad settings alike and stay alive. After other errors some rank may be dead.
    if (error.code() != ErrorCode::invalid_argument) may_stop_mpi_ = false;
    throw error.about("init", "");
  }
}

void Process::shutdown(ShutdownMode mode) {
  if (is_fork_) return;
  if (const auto engine = find_engine()) engine->check_may_wait();
  const Transition transition(*this);
  if (const auto engine = find_engine()) stop(*engine, mode);
}

void Process::leave() {
  if (is_fork_) return;
  if (const auto engine = find_engine()) engine->check_may_wait();
  const Transition transition(*this);
  auto engine = find_engine();
  if (!engine) return;
  const Placement& own = engine->placement();
  if (own.rank == kCoordinatorRank && own.size > 1) return retire(std::move(engine));
  stop(*engine, ShutdownMode::shut_down);
}

void Process::stop(Engine& engine, ShutdownMode mode) {
  const Engine::ShutdownResult result = engine.shutdown(mode);
  process_state_.first_id = result.next_id;
  may_stop_mpi_ = !result.halted;
  const std::scoped_lock lock(engine_mutex_);
  engine_.reset();
}

void Process::retire(std::shared_ptr<Engine> engine) {
  process_state_.first_id = engine->retire();
  const std::weak_ptr<Engine> retired = engine;
  std::unique_lock lock(engine_mutex_);
  retirement_ = run_detached("roundel-retire", [this, engine = std::move(engine)] {
    while (!engine->await_others()) {
      if (is_retired_job_over_) return;
    }
    may_stop_mpi_ = !engine->shutdown(ShutdownMode::retire).halted;
  });
  retired_ = retired;
  engine_.reset();
  lock.unlock();
  retirement_.wait_for(kTimeToLeaveTogether);
}

void Process::await_retired(Timeout patience, const InterruptCheck& interrupted) {
  if (!retirement_.valid()) return;
  Stopwatch stopwatch;
  do {
    if (interrupted && interrupted()) throw Error(ErrorCode::interrupted, "interrupted");
    if (!patience || stopwatch.elapsed() < *patience) continue;
    if (const auto engine = retired_.lock()) engine->end_job();
    patience.reset();
  } while (retirement_.wait_for(kWaitPeriod) != std::future_status::ready);
  retirement_.get();
}

std::shared_ptr<Engine> Process::find_engine() {
  const std::scoped_lock lock(engine_mutex_);
  return engine_;
}

std::shared_ptr<Engine> Process::engine() {
  if (is_fork_) throw fork_error();
  if (auto engine = find_engine()) return engine;
  throw Error(ErrorCode::not_initialized, "Roundel is not initialized; call init() first");
}

void Process::at_exit(int status) noexcept try {
  if (is_fork_ || in_transition_) return;
  // A failing rank must exit now, so that the launcher ends the job, and not wait for the others.
  status == 0 ? leave() : shutdown(ShutdownMode::shut_down);
  await_retired(status == 0 ? Timeout() : Duration());
  if (process_state_.mpi == nullptr || !may_stop_mpi_ || status != 0) return;
  finalize_mpi(*process_state_.mpi, time_to_stop_mpi_);
} catch (...) {  // NOLINT(bugprone-empty-catch): the other ranks will report this one as dead.
}

void Process::after_fork_in_child() noexcept {
  // The engine's threads do not exist in the child, so the engine is leaked rather than destroyed.
  if (engine_ && !is_fork_) engine_->close_after_fork();
  if (const auto retired = std::exchange(retired_, {}).lock()) retired->close_after_fork();
  retirement_ = {};
  is_fork_ = is_fork_ || engine_ || in_transition_;
  process_state_.mpi = nullptr;
  engine_mutex_.unlock();
}

}  // namespace roundel
