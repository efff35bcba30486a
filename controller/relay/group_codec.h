#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "controller/codec.h"
#include "controller/relay/groups.h"
#include "controller/relay/send_queue.h"

namespace roundel {

/// One end of the link between a relay and the coordinator, which carries a whole party's messages.
/// What is alike for all of the party is written once, whatever its size.
class GroupCodec {
 public:
  /// `member` is a place in the party.
  template <typename Message>
  using Handler = std::function<void(std::size_t member, Message)>;

  GroupCodec(RelayGroup group, std::size_t cache_capacity);

  [[nodiscard]] const RelayGroup& group() const { return group_; }

  // The relay's end.
  void write(std::size_t member, const RankMessage& message, SendQueue& sends);
  /// A request of each member, all with equal descriptors.
  void write(std::span<const Request> requests, SendQueue& sends);
  void read(wire::Reader& in, const Handler<CoordinatorMessage>& handle);

  // The coordinator's end.
  /// Takes decisions for members of the party.
  void write(std::span<const Envelope> envelopes, SendQueue& sends);
  /// Whether to say how long each member has waited, as a timeline must. At first it is said.
  void ask_for_ages(bool wanted, SendQueue& sends);
  void read(wire::Reader& in, const Handler<RankMessage>& handle);

 private:
  /// What to add to the first member's tickets to get each member's. Ranks count their own, but
  /// while they submit alike, these stay the same, and are not written again.
  class Offsets {
   public:
    explicit Offsets(std::size_t members) : values_(members) {}

    void write(std::span<const OperationId> ids, wire::Writer& out);
    void read(wire::Reader& in);
    [[nodiscard]] OperationId apply(std::size_t member, OperationId first) const;

   private:
    std::vector<std::uint64_t> values_;
  };

  /// Whether these begin with one batch for the whole party. If so, `first_ids_` has its first
  /// tickets.
  bool begins_with_common_batch(std::span<const Envelope> envelopes);

  RelayGroup group_;
  RankMessageEncoder encoder_;
  RankMessageDecoder decoder_;
  Offsets request_offsets_;
  Offsets batch_offsets_;
  bool with_ages_ = true;
  std::vector<OperationId> first_ids_;
};

}  // namespace roundel
