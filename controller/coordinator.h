#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.h"
#include "controller/messages.h"
#include "controller/request_table.h"
#include "process_sets/registry.h"
#include "process_sets/topology.h"

namespace roundel {

/// Decides, for the whole job, what runs in which order and what fails.
///
/// It commits a batch only once every member has asked for it, and numbers the batches of all sets
/// in one sequence. Each rank runs its share in that order, so the oldest unfinished batch can
/// always proceed, however the sets overlap.
///
/// A pure state machine: it has no sockets, threads or clock. Not thread-safe.
class Coordinator {
 public:
  /// Sees each operation once no member is missing, before it is judged.
  using Observer = std::function<void(const Entry&, Duration now)>;

  Coordinator(Topology topology, SetRegistry sets, Settings settings, Observer observer = {});

  /// Throws if the report is one that no member would send.
  void receive(Rank from, RankMessage message, Duration now);
  /// The link to `rank` has ended.
  void lost(Rank rank, std::string_view reason);
  /// From now on, the departure of its own rank is like any other, and does not end the job.
  void outlive_own_rank() { outlives_own_rank_ = true; }
  /// Sends heartbeats and checks the deadlines. Returns a warning if there are new stalls.
  std::optional<std::string> tick(Duration now);

  /// Fuses what has been agreed since the last call, and returns all there is to send, in order.
  std::vector<Envelope> take_messages();

  /// Whether all ranks are in good standing, and no request or error is waiting for any of them.
  [[nodiscard]] bool is_idle() const;
  /// Whether every rank has said goodbye, or the job has halted.
  [[nodiscard]] bool finished() const;

 private:
  enum class State : std::uint8_t { active, shutting_down, gone };

  struct Peer {
    State state = State::active;
    /// From an abort until this rank's `AbortAck`, its requests are left over from before the
    /// abort.
    bool stale = false;
    Duration last_heard{};
    /// When it last asked for something or began to wait.
    Duration last_active{};
  };

  void accept(Rank from, Request request, Duration now);
  void resolve(Entry entry);
  void change_sets(const Entry& entry);
  void commit_agreed();
  void abort(const Error& error);
  void leave(Rank rank);
  void halt(const Error& error);
  void broadcast(const CoordinatorMessage& message);

  void check_heartbeats(Duration now);
  void check_deadlock(Duration now);
  std::optional<std::string> check_stalls(Duration now);

  Peer& peer(Rank rank) { return peers_.at(static_cast<std::size_t>(rank)); }

  Topology topology_;
  SetRegistry sets_;
  Settings settings_;
  Observer observer_;
  std::vector<Peer> peers_;
  /// In the order in which they left, so that the first is blamed.
  std::vector<Rank> departed_;
  bool outlives_own_rank_ = false;
  bool aborted_ = false;
  bool halted_ = false;

  RequestTable requests_;
  /// Kept only for its memory.
  std::vector<Entry> complete_;
  std::vector<Entry> agreed_;
  std::uint64_t next_batch_ = 0;
  std::vector<Envelope> out_;
};

}  // namespace roundel
