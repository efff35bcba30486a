#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "controller/coordinator.h"
#include "controller/routing/trunk.h"
#include "runtime/base/pinned.h"

namespace roundel {

/// The coordinator's end of every `Uplink`. A pure state machine. Not thread-safe.
class Hub : Pinned {
 public:
  Hub(Coordinator& coordinator, Rank ranks, const std::vector<Party>& parties);

  /// Throws if the message is malformed.
  void receive(Rank from, std::span<const std::byte> message, Duration now);
  /// The link to `rank` has ended.
  void lost(Rank rank, std::string_view evidence);
  /// `with_ages` is whether the times of the ranks' next requests matter.
  void send(std::vector<Envelope> envelopes, bool with_ages, Mail& mail);

 private:
  struct Branch {
    Trunk trunk;
    /// Once the relay's rank is dismissed, the rest of its party hears from the coordinator itself.
    bool is_closed = false;
    std::vector<Envelope> outgoing;
  };

  struct Line {
    /// Null if the rank is in no party.
    Branch* branch = nullptr;
    /// Until its `Bypass`, what happens on its own link waits in `early` and `ending`.
    bool is_relayed = false;
    ReportDecoder decoder;
    std::vector<Report> early;
    std::optional<std::string> ending;
  };

  void take_relayed(Rank from, Report report, Duration now);
  Line& line(Rank rank) { return lines_.at(static_cast<std::size_t>(rank)); }

  Coordinator& coordinator_;
  std::vector<Branch> branches_;
  std::vector<Line> lines_;
};

}  // namespace roundel
