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

/// Carries one rank's messages to and from the coordinator, directly or through a relay. A state
/// machine. Not thread-safe.
class Uplink : NonMovable {
 public:
  /// `group` is this rank's relay group, which may be empty.
  static std::unique_ptr<Uplink> create(Rank rank, const RelayGroup& group,
                                        std::size_t cache_capacity);
  virtual ~Uplink() = default;

  virtual void send(RankMessage message, Duration now, SendQueue& sends) = 0;
  /// Returns the messages for this rank's client. Throws if the bytes are malformed.
  virtual std::vector<CoordinatorMessage> receive(Rank from, std::span<const std::byte> bytes,
                                                  Duration now, SendQueue& sends) = 0;
  /// Reports that a link within the group has closed. The rank at its other end may still be alive.
  virtual void link_lost(Duration now, SendQueue& sends) = 0;

  /// Returns when to call `release`, if any request is being held.
  [[nodiscard]] virtual std::optional<Duration> deadline() const { return std::nullopt; }
  virtual void release(Duration /*now*/, SendQueue& /*sends*/) {}
};

}  // namespace roundel
