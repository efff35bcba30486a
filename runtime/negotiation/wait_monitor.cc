#include "runtime/negotiation/wait_monitor.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

/// After giving up, how long to bear with a rank that is silent, and with ranks that are not. Those
/// are most likely busy with a long transfer, which is left to finish.
constexpr Duration kGraceIfSilent = std::chrono::seconds(1);
constexpr Duration kGraceIfRunning = std::chrono::seconds(60);

}  // namespace

Vigil::Vigil(const Job& job, Negotiator& negotiator, const Operation& operation, Timeout timeout,
             const InterruptCheck& interrupted)
    : job_(job),
      negotiator_(negotiator),
      operation_(operation),
      timeout_(timeout),
      check_interrupt_(interrupted) {}

Duration Vigil::slice() const {
  if (!timeout_ || reason_) return kPulsePeriod;
  return std::min(kPulsePeriod, *timeout_ - now_);
}

void Vigil::check() {
  now_ = watch_.elapsed();
  if (timeout_ && now_ >= *timeout_) give_up(concat("its timeout of ", *timeout_, " passed"));
  if (now_ < next_pulse_) return;
  next_pulse_ = now_ + kPulsePeriod;

  if (!std::exchange(said_blocked_, true)) {
    negotiator_.tell([&](Member& member) { member.blocked(operation_.ticket); });
  }
  if (!interrupted_ && check_interrupt_ && check_interrupt_()) {
    interrupted_ = true;
    give_up("it was interrupted");
  }
  if (!reason_ || forced_ || now_ - gave_up_at_ < kGraceIfSilent) return;
  negotiator_.tell([&](Member& member) {
    if (!member.silent().empty()) {
      force_end(member, member.silent(), "is not running");
    } else if (now_ - gave_up_at_ >= kGraceIfRunning) {
      force_end(member, operation_.set->ranks, "has not finished it");
    }
  });
}

std::optional<Error> Vigil::verdict() const {
  if (interrupted_) return Error(ErrorCode::interrupted, "interrupted");
  if (operation_.done && operation_.work.failure) return forced_;
  return std::nullopt;
}

void Vigil::give_up(std::string reason) {
  if (reason_) return;
  reason_ = std::move(reason);
  gave_up_at_ = now_;
  negotiator_.tell([&](Member& member) { member.withdraw(operation_.ticket, *reason_); });
}

void Vigil::force_end(Member& member, std::vector<Rank> culprits, std::string_view fault) {
  const Rank me = job_.invitation.rank;
  if (culprits.size() > 1) std::erase(culprits, me);
  const Descriptor& descriptor = *operation_.work.descriptor;
  const std::string account = concat(
      job_.topology.name(me), " gave up on ", descriptor.label(), " because ", reason_.value_or(""),
      ", but ", culprits.size() > 1 ? "one of " : "", job_.topology.name(culprits), " ", fault);
  forced_.emplace(ErrorCode::timeout,
                  concat(account, ". The job is aborted until all ranks call reset()"), culprits);
  if (member.abort({ErrorCode::aborted, forced_->what(), {me}}) || descriptor.kind != Kind::reset) {
    return member.fail(operation_.ticket, *forced_);
  }
  // The reset may yet succeed on the other ranks, and there is no further abort to fall back on.
  member.halt(forced_.emplace(ErrorCode::peer, account, culprits));
}

}  // namespace roundel
