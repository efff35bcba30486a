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

WaitMonitor::WaitMonitor(const Job& job, Negotiator& negotiator, Target target, Timeout timeout,
                         const InterruptCheck& interrupted)
    : job_(job),
      negotiator_(negotiator),
      target_(target),
      timeout_(timeout),
      check_interrupt_(interrupted) {}

Duration WaitMonitor::slice() const {
  if (!timeout_ || reason_) return kWaitPeriod;
  return std::min(kWaitPeriod, *timeout_ - now_);
}

void WaitMonitor::check() {
  now_ = watch_.elapsed();
  if (timeout_ && now_ >= *timeout_) give_up(concat("its timeout of ", *timeout_, " passed"));
  if (now_ < next_callback_) return;
  next_callback_ = now_ + kWaitPeriod;

  if (!std::exchange(reported_blocked_, true)) {
    negotiator_.update([&](ControllerClient& client) { client.blocked(target_.id); });
  }
  if (!interrupted_ && check_interrupt_ && check_interrupt_()) {
    interrupted_ = true;
    give_up("it was interrupted");
  }
  if (!reason_ || forced_ || now_ - gave_up_at_ < kGraceIfSilent) return;
  negotiator_.update([&](ControllerClient& client) {
    if (!client.silent().empty()) {
      force_end(client, client.silent(), "is not running");
    } else if (now_ - gave_up_at_ >= kGraceIfRunning) {
      force_end(client, target_.set.ranks, "has not finished it");
    }
  });
}

std::optional<Error> WaitMonitor::overriding_error(bool has_failed) const {
  if (interrupted_) return Error(ErrorCode::interrupted, "interrupted");
  if (has_failed) return forced_;
  return std::nullopt;
}

void WaitMonitor::give_up(std::string reason) {
  if (reason_) return;
  reason_ = std::move(reason);
  gave_up_at_ = now_;
  negotiator_.update([&](ControllerClient& client) { client.cancel(target_.id, *reason_); });
}

void WaitMonitor::force_end(ControllerClient& client, std::vector<Rank> suspects,
                            std::string_view fault) {
  const Rank me = job_.launch_info.rank;
  if (suspects.size() > 1) std::erase(suspects, me);
  const Descriptor& descriptor = target_.descriptor;
  const std::string description = concat(
      job_.topology.name(me), " gave up on ", descriptor.label(), " because ", reason_.value_or(""),
      ", but ", suspects.size() > 1 ? "one of " : "", job_.topology.name(suspects), " ", fault);
  forced_.emplace(ErrorCode::timeout,
                  concat(description, ". The job is aborted until all ranks call reset()"),
                  suspects);
  if (client.abort({ErrorCode::aborted, forced_->what(), {me}}) || descriptor.kind != Kind::reset) {
    return client.fail(target_.id, *forced_);
  }
  // The job is aborted already, and the other ranks may still complete the reset, so halt it.
  client.halt(forced_.emplace(ErrorCode::peer, description, suspects));
}

}  // namespace roundel
