#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/wire.h"

namespace roundel::net {

/// Which part of the runtime a frame is for.
enum class Channel : std::uint8_t { rendezvous, negotiation, store, last = store };

/// The payload's size in four bytes, least significant first, then the channel.
using FrameHeader = std::array<std::byte, 5>;

FrameHeader frame_header(Channel channel, std::size_t payload_size);

struct Frame {
  Channel channel{};
  std::span<const std::byte> payload;
};

/// Cuts a stream into frames. Its memory grows with what has arrived, not with what a header
/// claims.
class FrameReader {
 public:
  explicit FrameReader(std::size_t largest_payload) : largest_payload_(largest_payload) {}

  /// Where to put the next bytes of the stream. Invalidates earlier frames.
  std::span<std::byte> space();
  /// The same, but ending with the current frame, for a stream whose rest is someone else's.
  std::span<std::byte> space_within_frame();
  void filled(std::size_t size) { end_ += size; }

  /// Throws if the frame is too large or has no known channel.
  std::optional<Frame> next();

 private:
  /// With its header; only the header's, until that is complete.
  [[nodiscard]] std::size_t frame_size() const;

  std::size_t largest_payload_;
  wire::Bytes buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace roundel::net
