#include "runtime/inspection/inspector.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/thread.h"
#include "net/inspection_address.h"

namespace roundel {
namespace {

constexpr std::size_t kMaxStackBytes = std::size_t{32} << 10;
constexpr Duration kTimeToSend = std::chrono::seconds(2);

}  // namespace

Inspector::Inspector(const Job& job, net::ControlLoop& control_loop,
                     const BlockedThreads& blocked_threads, Callbacks callbacks)
    : is_coordinator_(job.launch_info.rank == kCoordinatorRank),
      control_loop_(control_loop),
      blocked_threads_(blocked_threads),
      callbacks_(std::move(callbacks)),
      log_(job.settings.log, job.launch_info.rank) {
  if (!job.launch_info.agent.empty()) connect_to_agent(job.launch_info.agent);
  control_loop_.listen(net::Channel::inspection, *this);
  thread_ = start_thread("roundel-inspect", [this] { serve(); });
}

void Inspector::ask(Rank rank) {
  if (rank == kCoordinatorRank) return take_question();
  control_loop_.send(rank, net::Channel::inspection, {});
}

void Inspector::stop() {
  if (is_stopping_.exchange(true)) return;
  loop_.post();
  thread_.join();
}

void Inspector::on_message(Rank from, std::span<const std::byte> message) {
  is_coordinator_ ? callbacks_.on_state(from, wire::decode<RankState>(message)) : take_question();
}

void Inspector::connect_to_agent(std::string_view address) try {
  File socket = net::begin_connect(net::Address::parse(net::inspection_address(address)));
  if (!net::is_connected(socket)) return;
  agent_.emplace(loop_, std::move(socket), /*max_message_bytes=*/0)
      .send_short(Environment::current().text(net::kWorkerVariable));
} catch (const Error& error) {
  log_.info(concat("roundelrun will not be able to inspect this rank: ", error.what()));
}

void Inspector::take_question() {
  is_asked_ = true;
  loop_.post();
}

void Inspector::serve() {
  for (; !is_stopping_; loop_.wait(std::chrono::hours(1))) {
    try {
      if (is_asked_.exchange(false)) answer_coordinator();
      while (agent_ && agent_->read()) answer_agent(*agent_);
    } catch (...) {
      log_.warning(concat("cannot tell what this rank is doing: ", current_error().what()));
    }
  }
}

void Inspector::answer_coordinator() {
  RankState state = own_state();
  if (is_coordinator_) return callbacks_.on_state(kCoordinatorRank, std::move(state));
  control_loop_.send(kCoordinatorRank, net::Channel::inspection, wire::encode(state));
}

void Inspector::answer_agent(net::Connection& agent) {
  Inspection inspection{.state = own_state()};
  if (is_coordinator_) callbacks_.describe_job(inspection);
  net::Waiter waiter(loop_, kTimeToSend);
  agent.send(as_text(wire::encode(inspection)), waiter);
}

RankState Inspector::own_state() const {
  ThreadDescription threads =
      callbacks_.describe_threads ? callbacks_.describe_threads() : ThreadDescription();
  std::ranges::copy(blocked_threads_.ids(), std::back_inserter(threads.background));
  RankState state = callbacks_.describe_operations();
  state.pid = ::getpid();
  state.stacks = escape_controls(threads.stacks.substr(0, kMaxStackBytes), Newlines::keep);
  state.has_active_thread |= has_active_thread(threads);
  return state;
}

}  // namespace roundel
