#pragma once

#include <cstddef>
#include <unordered_map>
#include <vector>

#include "base/wire.h"
#include "controller/messages.h"

namespace roundel {

/// Encodes one rank's messages to the coordinator. A descriptor that was sent before is replaced by
/// the number of the cache slot in which the decoder keeps it.
///
/// Only the sender assigns and evicts slots, in stream order, so the two ends cannot disagree. The
/// coordinator always compares whole descriptors, so the cache cannot hide a mismatch.
class RankMessageEncoder {
 public:
  explicit RankMessageEncoder(std::size_t cache_capacity) : capacity_(cache_capacity) {}

  void encode(const RankMessage& message, wire::Writer& out);

 private:
  struct WholeDescriptor {
    std::size_t operator()(const SharedDescriptor& descriptor) const { return descriptor->hash(); }
    bool operator()(const SharedDescriptor& left, const SharedDescriptor& right) const {
      return left == right || *left == *right;
    }
  };

  void encode(const SharedDescriptor& descriptor, wire::Writer& out);

  std::size_t capacity_;
  std::unordered_map<SharedDescriptor, std::size_t, WholeDescriptor, WholeDescriptor> slot_of_;
  std::vector<SharedDescriptor> slots_;
  std::size_t next_slot_ = 0;
};

/// Decodes the stream of one `RankMessageEncoder`.
class RankMessageDecoder {
 public:
  RankMessage decode(wire::Reader& in);

 private:
  SharedDescriptor decode_descriptor(wire::Reader& in);

  std::vector<SharedDescriptor> slots_;
};

void encode_age(Duration age, wire::Writer& out);
Duration decode_age(wire::Reader& in);

}  // namespace roundel
