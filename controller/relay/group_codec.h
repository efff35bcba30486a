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

/// Encodes and decodes at one end of the link between a relay and the coordinator. A request or
/// batch that is the same for the whole group is written once, whatever the group's size.
class GroupCodec {
 public:
  /// Receives each decoded message. `member` is an index in the group.
  template <typename Message>
  using Handler = std::function<void(std::size_t member, Message)>;

  GroupCodec(RelayGroup group, std::size_t cache_capacity);

  [[nodiscard]] const RelayGroup& group() const { return group_; }

  // The relay's end.
  void write(std::size_t member, const RankMessage& message, SendQueue& sends);
  /// Writes one merged request. Takes a request of each member, all with equal descriptors.
  void write(std::span<const Request> requests, SendQueue& sends);
  void read(wire::Reader& in, const Handler<CoordinatorMessage>& handle);

  // The coordinator's end.
  /// Every envelope must be for a member of the group.
  void write(std::span<const Envelope> envelopes, SendQueue& sends);
  /// Tells the relay whether to send the age of each member's request. At first the relay does.
  void ask_for_ages(bool wanted, SendQueue& sends);
  void read(wire::Reader& in, const Handler<RankMessage>& handle);

 private:
  /// The difference between each member's operation ids and the first member's. While the ranks
  /// submit the same operations, the differences stay constant, and are not sent again.
  class Offsets {
   public:
    explicit Offsets(std::size_t members) : values_(members) {}

    void write(std::span<const OperationId> ids, wire::Writer& out);
    void read(wire::Reader& in);
    [[nodiscard]] OperationId apply(std::size_t member, OperationId first) const;

   private:
    std::vector<std::uint64_t> values_;
  };

  /// Whether the envelopes start with the same batch for every member. If so, `first_ids_` gets
  /// each member's first operation id.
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
