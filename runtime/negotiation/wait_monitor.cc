#include "runtime/negotiation/wait_monitor.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

/// How long to wait after a cancel before aborting the job. If no rank is silent, a long transfer
/// is most likely under way, and gets time to finish.
constexpr Duration kGraceIfSilent = std::chrono::seconds(1);
constexpr Duration kGraceIfRunning = std::chrono::seconds(60);

}  // namespace

WaitMonitor::WaitMonitor(const Job& job, Negotiator& negotiator, const Descriptor& descriptor,
                         const ProcessSet& set, Timeout timeout, const InterruptCheck& interrupted)
    : job_(job),
      negotiator_(negotiator),
      descriptor_(descriptor),
      set_(set),
      timeout_(timeout),
      check_interrupt_(interrupted) {}

void WaitMonitor::follow(OperationId id) {
  id_ = id;
  reason_ ? cancel(*reason_) : announce_timeout();
}

Duration WaitMonitor::slice() const {
  if (!timeout_ || reason_) return kWaitPeriod;
  return std::min(kWaitPeriod, (has_recalled_ ? *timeout_ : *timeout_ / 2) - now_);
}

void WaitMonitor::check() {
  now_ = watch_.elapsed();
  // The ranks in a vote need time to submit their requests, or the timeout would name them too.
  if (timeout_ && now_ >= *timeout_ / 2 && !std::exchange(has_recalled_, true)) {
    negotiator_.update(std::mem_fn(&ControllerClient::recall_vote));
  }
  if (timeout_ && now_ >= *timeout_) give_up(concat("its timeout of ", *timeout_, " passed"));
  announce_timeout();
  if (now_ < next_callback_) return;
  next_callback_ = now_ + kWaitPeriod;

  if (id_ && !std::exchange(reported_blocked_, true)) {
    negotiator_.update([&](ControllerClient& client) { client.blocked(*id_); });
  }
  // A signal handler may call a collective, which it could not do from within a vote. So it waits
  // for the vote to be recalled, unless that takes longer than it should.
  const bool defers_signals =
      now_ < kSilence && negotiator_.query(std::mem_fn(&ControllerClient::is_voting));
  if (!interrupted_ && !defers_signals && check_interrupt_ && check_interrupt_()) {
    interrupted_ = true;
    give_up("it was interrupted");
  }
  if (!reason_ || forced_ || now_ - gave_up_at_ < kGraceIfSilent) return;
  negotiator_.update([&](ControllerClient& client) {
    if (!client.silent().empty()) {
      force_end(client, client.silent(), "is not running");
    } else if (now_ - gave_up_at_ >= kGraceIfRunning) {
      force_end(client, set_.ranks, "has not finished it");
    }
  });
}

std::optional<Error> WaitMonitor::overriding_error(bool has_failed) const {
  if (interrupted_) return Error(ErrorCode::interrupted, "interrupted");
  if (has_failed) return forced_;
  return std::nullopt;
}

void WaitMonitor::announce_timeout() {
  if (!timeout_ || !id_ || reason_ || now_ <= StateCache::time_to_ask(*timeout_)) return;
  if (std::exchange(has_announced_timeout_, true)) return;
  negotiator_.update([id = *id_](ControllerClient& client) { client.near_timeout(id); });
}

void WaitMonitor::give_up(std::string reason) {
  if (reason_) return;
  reason_ = std::move(reason);
  gave_up_at_ = now_;
  cancel(*reason_);
}

void WaitMonitor::cancel(const std::string& reason) {
  negotiator_.update(
      [&](ControllerClient& client) { id_ ? client.cancel(*id_, reason) : client.recall_vote(); });
}

void WaitMonitor::force_end(ControllerClient& client, std::vector<Rank> suspects,
                            std::string_view fault) {
  const Rank me = job_.launch_info.rank;
  if (suspects.size() > 1) std::erase(suspects, me);
  const std::string description =
      concat(job_.topology.name(me), " gave up on ", descriptor_.label(), " because ",
             reason_.value_or(""), ", but ", suspects.size() > 1 ? "one of " : "",
             job_.topology.name(suspects), " ", fault);
  forced_.emplace(ErrorCode::timeout,
                  concat(description, ". The job is aborted until all ranks call reset()"),
                  suspects);
  if (client.abort({ErrorCode::aborted, forced_->what(), {me}}) ||
      descriptor_.kind != Kind::reset) {
    if (id_) client.fail(*id_, *forced_);
    return;
  }
  // The job is aborted already, and the other ranks may still complete the reset, so halt it.
  client.halt(forced_.emplace(ErrorCode::peer, description, suspects));
}

}  // namespace roundel
