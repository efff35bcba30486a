#include "ops/transport/transport.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"

namespace roundel {
namespace {

/// Room for the ballots of a vote, however small the capacity is.
constexpr std::size_t kMinStagingBytes = std::size_t{128} << 10;

}  // namespace

Transport::Transport(const Settings& settings, Rank ranks, std::size_t default_capacity,
                     Duration spin)
    : capacity_(fit_capacity(
          settings.staging_bytes != 0 ? settings.staging_bytes : default_capacity, ranks)),
      spin_(spin),
      staging_(std::max(2 * capacity_, kMinStagingBytes)) {
  if (settings.peer_timeout) silence_limit_ = *settings.peer_timeout * 2 / 3;
}

bool Transport::wait(Transfer& transfer, const WaitCallback& on_wait,
                     const std::function<bool()>& gives_up) {
  const auto is_over = [&] {
    if (interrupted_) throw transfer_interrupted();
    return transfer.is_done || test(transfer) || (gives_up && gives_up());
  };
  if (spin_until(spin_, is_over)) return transfer.is_done;
  const Duration period = transfer.tag == Tag::ballot ? kVoteWaitPeriod : kWaitPeriod;
  Stopwatch stopwatch;
  Duration next_callback = period;
  Duration next_link_check = kWaitPeriod;
  do {
    const Duration waited = stopwatch.elapsed();
    if (waited >= next_callback) {
      next_callback = waited + period;
      on_wait();
    }
    if (waited >= next_link_check && report_) {
      next_link_check = waited + kWaitPeriod;
      for (LostLink& link : find_lost_links()) report_(std::move(link));
    }
    sleep(waited, period);
  } while (!spin_until(spin_, is_over));
  return transfer.is_done;
}

void Transport::interrupt() {
  interrupted_ = true;
  wake();
}

void Transport::rewind() {
  ++epoch_;
  interrupted_ = false;
}

}  // namespace roundel
