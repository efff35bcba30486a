#include "net/bootstrap/bootstrap.h"

#include <poll.h>

#include <utility>

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

/// A rank that dies before it has called rank 0 is missed by nobody but the launcher.
Attendance heeding_recall(Attendance attendance) {
  if (attendance.launch_info.recall < 0) return attendance;
  attendance.on_wait = [recall = attendance.launch_info.recall,
                        on_wait = std::move(attendance.on_wait)] {
    on_wait();
    if (is_ready(recall, POLLIN)) throw Error(ErrorCode::peer, "the launcher has lost a rank");
  };
  return attendance;
}

}  // namespace

Bootstrap::Bootstrap(Attendance attendance)
    : attendance_(heeding_recall(std::move(attendance))), assembly_(assemble(loop_, attendance_)) {}

std::string Bootstrap::name(Rank rank) const {
  return concat("rank ", rank, " (", ranks().at(static_cast<std::size_t>(rank)).host, ")");
}

std::vector<Address> Bootstrap::proven_addresses() const {
  std::vector<Address> addresses;
  for (const auto& [rank, line] : assembly_.lines) addresses.push_back(line.local_address());
  return addresses;
}

std::vector<std::string> Bootstrap::allgather(const std::string& own) {
  if (launch_info().rank != kCoordinatorRank) {
    tell_all(std::nullopt, {own});
    await_all();
    return std::exchange(heard_, {}).at(kCoordinatorRank);
  }
  await_all();
  std::vector<std::string> all{own};
  for (const auto& [rank, texts] : std::exchange(heard_, {})) all.push_back(texts.at(0));
  tell_all(std::nullopt, all);
  return all;
}

void Bootstrap::check() {
  attendance_.on_wait();
  for (auto& [rank, line] : assembly_.lines) hear(rank, line);
}

void Bootstrap::fail(const Error& error) {
  // A rank that was interrupted just leaves, which the others report in their own words.
  if (error.code() == ErrorCode::interrupted) return;
  if (!error.ranks().empty()) return tell_all(error, {});
  const Rank me = launch_info().rank;
  const bool is_refusal = error.code() == ErrorCode::invalid_argument;
  tell_all(Error(is_refusal ? error.code() : ErrorCode::peer,
                 concat(name(me), " failed: ", error.what()), {me}),
           {});
}

std::vector<Link> Bootstrap::finish() {
  allgather("");
  std::vector<Link> links;
  for (auto& [rank, line] : std::exchange(assembly_.lines, {})) {
    links.push_back({rank, line.take_socket()});
  }
  return links;
}

void Bootstrap::hear(Rank rank, Connection& line) {
  const std::optional<std::string> message = line.read();
  if (line.has_hung_up()) {
    throw Error(ErrorCode::peer, concat(name(rank), " died or gave up"), {rank});
  }
  if (!message) return;
  wire::Reader in(bytes_of(*message));
  if (const auto error = in.read<std::optional<Error>>()) throw Error(*error);
  heard_[rank] = in.read<std::vector<std::string>>();
}

void Bootstrap::await_all() {
  // Whoever is stuck in a step of its own knows best why, and rank 0 knows who that is.
  const Duration extra = launch_info().rank == kCoordinatorRank ? 2s : 4s;
  Waiter waiter(loop_, extended(timeout(), extra));
  for (check(); heard_.size() < assembly_.lines.size(); check()) {
    if (waiter.wait()) continue;
    for (const auto& [rank, line] : assembly_.lines) {
      if (heard_.contains(rank)) continue;
      throw Error(ErrorCode::peer,
                  concat(name(rank), " did not get through init within ", timeout().value_or(0s)),
                  {rank});
    }
  }
}

void Bootstrap::tell_all(const std::optional<Error>& error, const std::vector<std::string>& texts) {
  wire::Bytes message;
  wire::Writer(message).write(error, texts);
  Waiter waiter(loop_, timeout(), attendance_.on_wait);
  for (const auto& [rank, line] : assembly_.lines) line.send(as_text(message), waiter);
}

}  // namespace roundel::net
