#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/non_movable.h"
#include "controller/relay/groups.h"
#include "controller/relay/send_queue.h"

namespace roundel {

/// A member's way to the coordinator and back. A pure state machine. Not thread-safe.
class Uplink : NonMovable {
 public:
  /// `group` is this rank's, and may be empty.
  static std::unique_ptr<Uplink> create(Rank rank, const RelayGroup& group,
                                        std::size_t cache_capacity);
  virtual ~Uplink() = default;

  virtual void send(RankMessage message, Duration now, SendQueue& sends) = 0;
  /// Returns what is for this rank's member. Throws if the message is malformed.
  virtual std::vector<CoordinatorMessage> receive(Rank from, std::span<const std::byte> bytes,
                                                  Duration now, SendQueue& sends) = 0;
  /// A link within the party has ended, which need not mean that a rank has.
  virtual void link_lost(Duration now, SendQueue& sends) = 0;

  /// When to call `release`, if it is holding anything back.
  [[nodiscard]] virtual std::optional<Duration> deadline() const = 0;
  virtual void release(Duration now, SendQueue& sends) = 0;
};

}  // namespace roundel
