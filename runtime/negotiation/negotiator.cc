#include "runtime/negotiation/negotiator.h"

#include <algorithm>

#include "runtime/profiling/operation_log.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// Ticks are frequent enough to meet each deadline closely, and for a rank that was paused to
/// receive its peers' heartbeats before it times them out.
Duration tick_period(const Settings& settings) {
  Duration period = kMaxTickPeriod;
  for (const Timeout& limit :
       {settings.peer_timeout, settings.deadlock_timeout, settings.stall_warning,
        settings.stall_deadline, settings.nccl_timeout}) {
    if (limit) period = std::min(period, *limit / 10);
  }
  return std::max<Duration>(period, 5ms);
}

/// A vote between hosts waits for a stopped rank until the peer timeout, whatever the stall
/// deadline.
bool uses_votes(const Job& job) {
  const Timeout peer_timeout = job.settings.peer_timeout;
  const Timeout stall_deadline = job.settings.stall_deadline;
  const bool may_stall_first = stall_deadline && (!peer_timeout || *stall_deadline < *peer_timeout);
  return job.settings.cache_capacity != 0 && !(job.fabric.network && may_stall_first);
}

profiling::Negotiated to_event(const Entry& entry, Duration now) {
  profiling::Negotiated event{.operation = entry.descriptor()};
  const Clock::time_point origin = Clock::now() - now;
  for (std::size_t member = 0; member < entry.slots.size(); ++member) {
    const Entry::Slot& slot = entry.slots[member];
    if (!slot.joined)
      event.arrivals.push_back({entry.set->ranks[member], origin + slot.requested_at});
  }
  return event;
}

}  // namespace

Negotiator::CoordinatorSide::CoordinatorSide(const Job& job, profiling::Recorder& recorder,
                                             const Callbacks& callbacks)
    : coordinator(job.topology, job.sets, job.settings,
                  {.on_request =
                       [log = profiling::OperationLog(job)](Rank from, const Request& request) {
                         log.requested(*request.descriptor, from);
                       },
                   .on_complete =
                       [&recorder](const Entry& entry, Duration now) {
                         if (recorder.is_active()) recorder.record(to_event(entry, now));
                       },
                   .ask_for_state = callbacks.ask_for_state}),
      router(coordinator, job.topology.size(), job.relay_groups) {}

Negotiator::Negotiator(const Job& job, net::ControlLoop& control_loop,
                       profiling::Recorder& recorder, Callbacks callbacks)
    : control_loop_(control_loop),
      fabric_(job.fabric),
      recorder_(recorder),
      callbacks_(std::move(callbacks)),
      log_(job.settings.log, job.launch_info.rank),
      tick_period_(tick_period(job.settings)),
      uses_votes_(uses_votes(job)),
      clock_(tick_period_),
      client_(job.topology, job.sets, job.settings.peer_timeout, job.settings.cache_capacity != 0) {
  if (const Rank rank = job.launch_info.rank; rank == kCoordinatorRank) {
    coordinator_side_ = std::make_unique<CoordinatorSide>(job, recorder, callbacks_);
  } else {
    uplink_ =
        Uplink::create(rank, relay_group_of(rank, job.relay_groups), job.settings.cache_capacity);
  }
  control_loop_.listen(net::Channel::negotiation, *this);
  control_loop_.after(tick_period_, [this] { tick(); });
}

void Negotiator::submit(Request request, Send send, bool may_vote) {
  const std::scoped_lock lock(mutex_);
  const std::size_t bytes = request.descriptor->bytes();
  client_.submit(std::move(request), may_vote);
  if (send == Send::now) return progress();
  if (send == Send::on_flush) return;
  burst_.add(bytes);
  if (!std::exchange(has_burst_timer_, true)) {
    control_loop_.after(Burst::kPeriod, [this] { check_burst(); });
  }
}

void Negotiator::check_burst() {
  const std::scoped_lock lock(mutex_);
  const Duration left = burst_.time_left(Clock::now());
  has_burst_timer_ = left > Duration();
  if (!has_burst_timer_) return progress();
  control_loop_.after(left, [this] { check_burst(); });
}

void Negotiator::flush() {
  const std::scoped_lock lock(mutex_);
  progress();
}

void Negotiator::report_gpu_progress() {
  const std::scoped_lock lock(mutex_);
  std::optional<GpuProgress> gpu = callbacks_.take_gpu_progress();
  if (!gpu) return;
  client_.report(std::move(*gpu));
  progress();
}

bool Negotiator::may_vote_on(const Descriptor& descriptor) const {
  // The timeline and the report need each rank's arrival, which ballots from other hosts lack.
  return uses_votes_ && may_be_voted_on(descriptor) && !(fabric_.network && recorder_.is_active());
}

std::optional<VoteId> Negotiator::begin_vote(Vote action, std::vector<Request>& ballot) {
  const std::scoped_lock lock(mutex_);
  return client_.begin_vote(action, ballot);
}

void Negotiator::finish_vote(std::size_t agreed, std::vector<Batch> batches, Duration waited) {
  const std::scoped_lock lock(mutex_);
  client_.finish_vote(agreed, std::move(batches), waited);
  if (!client_.is_quiet() || vote_advice_ != VoteAdvice::wait) progress();
}

void Negotiator::record_state(Rank rank, RankState state) {
  const std::scoped_lock lock(mutex_);
  coordinator_side_->coordinator.receive(rank, std::move(state), read_clock());
}

std::string Negotiator::describe_missing_calls() {
  const std::scoped_lock lock(mutex_);
  return coordinator_side_->coordinator.describe_missing_calls();
}

void Negotiator::leave(ShutdownMode mode) {
  const std::scoped_lock lock(mutex_);
  if (coordinator_side_ && mode == ShutdownMode::retire)
    coordinator_side_->coordinator.outlive_own_rank();
  client_.leave();
  progress();
}

void Negotiator::end_job() {
  const std::scoped_lock lock(mutex_);
  coordinator_side_->coordinator.end_job();
  progress();
}

bool Negotiator::await_left() {
  std::unique_lock lock(mutex_);
  return on_finished_.wait_for(lock, kWaitPeriod, [this] { return client_.finished(); });
}

bool Negotiator::await_finished() {
  std::unique_lock lock(mutex_);
  return on_finished_.wait_for(lock, kWaitPeriod, [this] { return finished(); });
}

void Negotiator::on_message(Rank from, std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  if (coordinator_side_) {
    coordinator_side_->router.receive(from, bytes, read_clock(), sends_);
  } else {
    receive(from, bytes);
  }
  progress();
}

void Negotiator::on_closed(Rank peer, std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  if (coordinator_side_) {
    coordinator_side_->coordinator.lost(peer, reason);
  } else if (peer == kCoordinatorRank) {
    client_.lost(peer, reason);
  } else {
    uplink_->link_lost(read_clock(), sends_);
  }
  progress();
}

void Negotiator::tick() {
  report_gpu_progress();
  std::optional<std::string> warning;
  std::vector<Rank> silent_relays;
  {
    const std::scoped_lock lock(mutex_);
    const Duration now = read_clock();
    client_.tick(now);
    if (coordinator_side_) warning = coordinator_side_->coordinator.tick(now);
    progress();
    if (coordinator_side_) silent_relays = coordinator_side_->router.take_silent_relays();
  }
  if (warning) log_.warning(*warning);
  for (const Rank relay : silent_relays) {
    log_.warning(concat("rank ", relay,
                        " does not seem to be running, so the other ranks of its host ",
                        "will do without it as their relay until the next init()"));
  }
  control_loop_.after(tick_period_, [this] { tick(); });
}

void Negotiator::progress() {
  burst_ = {};
  coordinator_side_ ? coordinate(*coordinator_side_) : send_up(client_.take_messages());
  sends_.deliver([this](Rank to, const wire::Bytes& bytes) {
    control_loop_.send(to, net::Channel::negotiation, bytes);
  });
  callbacks_.act(client_.take_actions());
  if (vote_advice_ != client_.vote_advice()) {
    vote_advice_ = client_.vote_advice();
    fabric_.wake();
  }

  if (const auto& close_reason = client_.close_reason()) {
    if (!std::exchange(closed_, true)) callbacks_.closed(*close_reason);
    if (client_.finished()) on_finished_.notify_all();
  }
}

void Negotiator::coordinate(CoordinatorSide& side) {
  const Duration now = read_clock();
  // This rank may answer the coordinator at once, as when it exits a term.
  do {
    for (RankMessage& message : client_.take_messages()) {
      side.coordinator.receive(kCoordinatorRank, std::move(message), now);
    }
    std::vector<Envelope> envelopes = side.coordinator.take_messages();
    const auto is_own = [](const Envelope& envelope) { return envelope.to == kCoordinatorRank; };
    for (Envelope& envelope : envelopes) {
      if (is_own(envelope)) client_.receive(std::move(envelope.message), now);
    }
    std::erase_if(envelopes, is_own);
    side.router.send(std::move(envelopes), recorder_.is_active(), sends_);
  } while (client_.has_messages());
}

void Negotiator::send_up(std::vector<RankMessage> messages) {
  const Duration now = read_clock();
  for (RankMessage& message : messages) uplink_->send(std::move(message), now, sends_);
  const std::optional<Duration> deadline = uplink_->deadline();
  if (!deadline) return;
  if (*deadline <= now) return uplink_->release(now, sends_);
  if (std::exchange(has_relay_timer_, true)) return;
  control_loop_.after(*deadline - now,
                      [this] { update([this](ControllerClient&) { has_relay_timer_ = false; }); });
}

void Negotiator::receive(Rank from, std::span<const std::byte> bytes) try {
  const Duration now = read_clock();
  for (CoordinatorMessage& message : uplink_->receive(from, bytes, now, sends_))
    client_.receive(std::move(message), now);
} catch (...) {
  client_.lost(from, concat("its message could not be handled (", current_error().what(), ")"));
}

Duration Negotiator::read_clock() {
  const Duration now = clock_.elapsed();
  if (coordinator_side_ && clock_.last_gap() > 3 * tick_period_) {
    coordinator_side_->coordinator.resume(clock_.last_gap(), now);
  }
  return now;
}

bool Negotiator::finished() const {
  return client_.finished() && (!coordinator_side_ || coordinator_side_->coordinator.finished());
}

}  // namespace roundel
