#include "runtime/negotiation/negotiator.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

using namespace std::chrono_literals;

/// Short enough to keep each deadline closely, and for a rank that was paused to hear from its
/// peers before it gives up on them.
Duration tick_period(const Settings& settings) {
  Duration period = kMaxTickPeriod;
  for (const Timeout& limit : {settings.peer_timeout, settings.deadlock_timeout,
                               settings.stall_warning, settings.stall_deadline}) {
    if (limit) period = std::min(period, *limit / 10);
  }
  return std::max<Duration>(period, 5ms);
}

profiling::Gathered gathered(const Entry& entry, Duration now) {
  profiling::Gathered event{.operation = entry.descriptor()};
  const Clock::time_point origin = Clock::now() - now;
  for (std::size_t member = 0; member < entry.seats.size(); ++member) {
    const Entry::Seat& seat = entry.seats[member];
    if (!seat.joined) event.arrivals.push_back({entry.set->ranks[member], origin + seat.asked_at});
  }
  return event;
}

}  // namespace

Negotiator::Chair::Chair(const Job& job, profiling::Recorder& recorder)
    : coordinator(job.topology, job.sets, job.settings,
                  [&recorder](const Entry& entry, Duration now) {
                    if (recorder.is_active()) recorder.record(gathered(entry, now));
                  }),
      hub(coordinator, job.topology.size(), job.relay_groups) {}

Negotiator::Negotiator(const Job& job, net::ControlLoop& control_loop, ShmNegotiator& shm,
                       profiling::Recorder& recorder, Callbacks callbacks)
    : control_loop_(control_loop),
      shm_(shm),
      recorder_(recorder),
      callbacks_(std::move(callbacks)),
      log_(job.settings.log, job.launch_info.rank),
      tick_period_(tick_period(job.settings)),
      clock_(tick_period_),
      client_(job.topology, job.sets, job.settings.peer_timeout) {
  if (const Rank rank = job.launch_info.rank; rank == kCoordinatorRank) {
    chair_ = std::make_unique<Chair>(job, recorder);
  } else {
    uplink_ =
        Uplink::create(rank, relay_group_of(rank, job.relay_groups), job.settings.cache_capacity);
  }
  control_loop_.listen(net::Channel::negotiation, *this);
  control_loop_.after(tick_period_, [this] { tick(); });
}

void Negotiator::submit(Request request, Send send) {
  const std::scoped_lock lock(mutex_);
  const std::size_t bytes = request.descriptor->bytes();
  client_.submit(std::move(request));
  if (send == Send::now) return pump();
  if (send == Send::on_flush) return;
  burst_.add(bytes);
  if (!std::exchange(gathering_, true)) {
    control_loop_.after(Burst::kPeriod, [this] { check_burst(); });
  }
}

void Negotiator::check_burst() {
  const std::scoped_lock lock(mutex_);
  const Duration left = burst_.time_left(Clock::now());
  gathering_ = left > Duration();
  if (!gathering_) return pump();
  control_loop_.after(left, [this] { check_burst(); });
}

void Negotiator::flush() {
  const std::scoped_lock lock(mutex_);
  pump();
}

std::vector<Request> Negotiator::propose() {
  const std::scoped_lock lock(mutex_);
  return client_.propose();
}

void Negotiator::leave(ShutdownMode mode) {
  const std::scoped_lock lock(mutex_);
  if (chair_ && mode == ShutdownMode::retire) chair_->coordinator.outlast_own_rank();
  client_.leave();
  pump();
}

bool Negotiator::await_finished() {
  std::unique_lock lock(mutex_);
  return on_finished_.wait_for(lock, kWaitPeriod, [this] { return finished(); });
}

void Negotiator::on_message(Rank from, std::span<const std::byte> message) {
  const std::scoped_lock lock(mutex_);
  if (chair_) {
    chair_->hub.receive(from, message, clock_.elapsed(), mail_);
  } else {
    hear(from, message);
  }
  pump();
}

void Negotiator::on_closed(Rank peer, std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  if (chair_) {
    chair_->coordinator.lost(peer, reason);
  } else if (peer == kCoordinatorRank) {
    client_.lost(peer, reason);
  } else {
    uplink_->cut(clock_.elapsed(), mail_);
  }
  pump();
}

void Negotiator::tick() {
  std::optional<std::string> warning;
  std::vector<Rank> silent_relays;
  {
    const std::scoped_lock lock(mutex_);
    const Duration now = clock_.elapsed();
    client_.tick(now);
    if (chair_) warning = chair_->coordinator.tick(now);
    pump();
    if (chair_) silent_relays = chair_->hub.take_silent_relays();
  }
  if (warning) log_.warning(*warning);
  for (const Rank relay : silent_relays) {
    log_.warning(concat("rank ", relay,
                        " does not seem to be running, so the other ranks of its host ",
                        "will do without it as their relay until the next init()"));
  }
  control_loop_.after(tick_period_, [this] { tick(); });
}

void Negotiator::pump() {
  burst_ = {};
  chair_ ? coordinate(*chair_, client_.take_reports()) : send_up(client_.take_reports());
  mail_.deliver([this](Rank to, const wire::Bytes& message) {
    control_loop_.send(to, net::Channel::negotiation, message);
  });
  callbacks_.act(client_.take_actions());

  if (const auto& closure = client_.closure()) {
    if (!std::exchange(closed_, true)) callbacks_.closed(*closure);
    if (finished()) on_finished_.notify_all();
  }
}

void Negotiator::coordinate(Chair& chair, std::vector<RankMessage> reports) {
  const Duration now = clock_.elapsed();
  for (RankMessage& report : reports)
    chair.coordinator.receive(kCoordinatorRank, std::move(report), now);
  std::vector<Envelope> envelopes = chair.coordinator.take_decisions();
  shm_.rule(!envelopes.empty(), chair.coordinator.is_idle());
  const auto is_own = [](const Envelope& envelope) { return envelope.to == kCoordinatorRank; };
  for (Envelope& envelope : envelopes) {
    if (is_own(envelope)) client_.receive(std::move(envelope.message), now);
  }
  std::erase_if(envelopes, is_own);
  chair.hub.send(std::move(envelopes), recorder_.is_active(), mail_);
}

void Negotiator::send_up(std::vector<RankMessage> reports) {
  const Duration now = clock_.elapsed();
  for (RankMessage& report : reports) uplink_->send(std::move(report), now, mail_);
  const std::optional<Duration> deadline = uplink_->deadline();
  if (!deadline) return;
  if (*deadline <= now) return uplink_->release(now, mail_);
  if (std::exchange(awaits_deadline_, true)) return;
  control_loop_.after(*deadline - now,
                      [this] { tell([this](ControllerClient&) { awaits_deadline_ = false; }); });
}

void Negotiator::hear(Rank from, std::span<const std::byte> message) try {
  const Duration now = clock_.elapsed();
  for (CoordinatorMessage& decision : uplink_->receive(from, message, now, mail_))
    client_.receive(std::move(decision), now);
} catch (...) {
  client_.lost(from, concat("its message could not be handled (", current_error().what(), ")"));
}

bool Negotiator::finished() const {
  return client_.finished() && (!chair_ || chair_->coordinator.finished());
}

}  // namespace roundel
