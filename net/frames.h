#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/wire.h"

namespace roundel::net {

/// Which part of the runtime a frame is for. `fragment` is for the pieces of a bulk message.
enum class Channel : std::uint8_t {
  rendezvous,
  negotiation,
  store,
  inspection,
  fragment,
  last = fragment
};

/// The payload's size in four bytes, least significant first, then the channel.
using FrameHeader = std::array<std::byte, 5>;

FrameHeader frame_header(Channel channel, std::size_t payload_size);

struct Frame {
  Channel channel{};
  std::span<const std::byte> payload;
};

/// Splits a byte stream into frames. Memory grows with the bytes received, not with a header's
/// size.
class FrameReader {
 public:
  explicit FrameReader(std::size_t max_payload) : max_payload_(max_payload) {}

  /// Returns room for the next bytes of the stream, and invalidates earlier frames.
  std::span<std::byte> space();
  /// Like `space`, but ends with the current frame, so that later bytes stay in the socket.
  std::span<std::byte> space_within_frame();
  void filled(std::size_t size) { end_ += size; }

  /// Throws if the frame is too large or has no known channel.
  std::optional<Frame> next();

 private:
  /// The current frame's size including its header, or the header's size until that has arrived.
  [[nodiscard]] std::size_t frame_size() const;

  std::size_t max_payload_;
  wire::Bytes buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace roundel::net
