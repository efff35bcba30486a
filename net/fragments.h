#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "base/wire.h"
#include "net/frames.h"

// Splits a long message into frames of `Channel::fragment`, so that other messages can go between
// them. The first fragment gives the message's channel and size, and the others give its bytes.
namespace roundel::net {

inline constexpr std::size_t kFragmentBytes = std::size_t{64} << 10;

/// A message that may be long. Its bytes are `head` and then `body`, which several messages may
/// share, and which may be null.
struct BulkMessage {
  wire::Bytes head;
  std::shared_ptr<const wire::Bytes> body;

  [[nodiscard]] std::size_t size() const { return head.size() + (body ? body->size() : 0); }
  [[nodiscard]] wire::Bytes joined() const;
};

/// Turns one message into frames. A short message becomes one ordinary frame. Not thread-safe.
class Fragmenter {
 public:
  Fragmenter(Channel channel, BulkMessage message);

  /// Must not be called once `is_done`. The frame is valid as long as this object.
  Frame next();
  [[nodiscard]] bool is_done() const { return has_begun_ && offset_ == message_.size(); }

 private:
  Channel channel_;
  BulkMessage message_;
  wire::Bytes first_payload_;
  bool has_begun_ = false;
  std::size_t offset_ = 0;
};

/// Joins the fragments that arrive on one link. Not thread-safe.
class Reassembler {
 public:
  struct Message {
    Channel channel;
    wire::Bytes bytes;
    /// If there was no memory for the message, `bytes` has only its first `kKeptBytes`.
    bool is_truncated = false;
  };

  static constexpr std::size_t kKeptBytes = 16;

  explicit Reassembler(std::size_t max_message_bytes) : max_message_bytes_(max_message_bytes) {}

  /// Returns the message that this fragment completes, if any. Throws if the fragment is malformed.
  std::optional<Message> add(std::span<const std::byte> fragment);

 private:
  std::size_t max_message_bytes_;
  Message message_{};
  /// 0 between messages.
  std::size_t missing_bytes_ = 0;
};

}  // namespace roundel::net
