#include "launcher/job/inspection.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeForWorkers = 2s;
constexpr Duration kTimeForLauncher = 10s;

/// Containers may share a network namespace, and each number their processes from 1.
net::Address address_of(pid_t launcher) {
  struct stat process_namespace{};
  ::stat("/proc/self/ns/pid", &process_namespace);
  return net::Address::parse(concat("@roundel-inspect-", process_namespace.st_ino, "-", launcher));
}

File connect_to(pid_t launcher) try {
  File socket = net::begin_connect(address_of(launcher));
  if (net::is_connected(socket)) return socket;
  throw Error(ErrorCode::peer, "it accepts no connection");
} catch (const Error& error) {
  throw invalid_argument("--inspect: process ", launcher,
                         " is not a roundelrun of yours with a running job: ", error.what());
}

}  // namespace

InspectionRound::InspectionRound(const std::vector<WorkerId>& workers, Duration now)
    : silent_(workers), deadline_(now + kTimeForWorkers) {}

void InspectionRound::record(const InspectionAnswer& answer) {
  if (std::erase(silent_, answer.worker) == 0) return;
  auto [state, missing_calls, report] = decode<Inspection>(answer.bytes);
  states_[answer.worker] = std::move(state);
  if (!missing_calls.empty()) missing_calls_ = std::move(missing_calls);
  if (!report.empty()) report_ = std::move(report);
}

bool InspectionRound::is_over(Duration now) const {
  return silent_.empty() || now >= deadline_;
}

std::string InspectionRound::describe(const Topology& topology) const {
  std::string text = "What the ranks are doing:";
  if (!missing_calls_.empty()) text += concat("\n  ", missing_calls_);
  if (!silent_.empty()) {
    text += concat("\n  ", topology.name(silent_),
                   ": no answer. That is normal before init(), after shutdown() or the end of the "
                   "program, and while a process is stopped");
  }
  return concat(text, describe_states(topology, states_, states_.size()), "\n", report_);
}

InspectionServer::InspectionServer(net::EventLoop& loop)
    : loop_(loop), listener_(loop, net::listen_at(address_of(::getpid()))) {}

bool InspectionServer::advance() {
  while (File socket = net::accept_from(listener_.file())) {
    clients_.push_back({.socket = {loop_, std::move(socket)}});
  }
  listener_.watch_readable();
  clients_.remove_if(send_more);
  return std::ranges::any_of(clients_, [](const Client& each) { return !each.unsent; });
}

void InspectionServer::answer(const std::string& text) {
  for (Client& client : clients_) {
    if (!client.unsent) client.unsent = text;
  }
  clients_.remove_if(send_more);
}

bool InspectionServer::send_more(Client& client) {
  if (!client.unsent) return false;
  const auto sent = net::send_some(client.socket.get(), bytes_of(*client.unsent), {});
  if (!sent || client.unsent->erase(0, *sent).empty()) return true;
  client.socket.watch_writable();
  return false;
}

std::string inspect_job(pid_t launcher) {
  net::EventLoop loop;
  const net::WatchedFile socket(loop, connect_to(launcher));
  net::Waiter waiter(loop, kTimeForLauncher);
  std::string text;
  std::array<std::byte, 65'536> block{};
  File attachment;
  while (const auto size = net::receive_some(socket.get(), block, attachment)) {
    text += as_text(std::span(block).first(*size));
    socket.watch_readable();
    if (*size != 0 || waiter.wait()) continue;
    throw Error(ErrorCode::timeout,
                concat("--inspect: process ", launcher, " does not answer. Is it stopped?"));
  }
  if (text.empty()) throw Error(ErrorCode::peer, "--inspect: the job has ended");
  return text;
}

}  // namespace roundel::launcher
