#include "net/frames.h"

#include <algorithm>
#include <boost/endian/conversion.hpp>
#include <utility>

namespace roundel::net {
namespace {

constexpr std::size_t kHeaderBytes = sizeof(FrameHeader);
constexpr std::size_t kSizeBytes = kHeaderBytes - 1;
constexpr std::size_t kMinSpace = std::size_t{16} << 10;
/// A buffer that has grown past this size for one frame is freed afterwards.
constexpr std::size_t kMaxIdleBytes = std::size_t{4} << 20;

}  // namespace

FrameHeader frame_header(Channel channel, std::size_t payload_size) {
  FrameHeader header{};
  boost::endian::store_little_u32(reinterpret_cast<unsigned char*>(header.data()),
                                  static_cast<std::uint32_t>(payload_size));
  header.back() = static_cast<std::byte>(channel);
  return header;
}

std::span<std::byte> FrameReader::space() {
  if (begin_ != 0) {
    std::copy(buffer_.data() + begin_, buffer_.data() + end_, buffer_.data());
    end_ -= std::exchange(begin_, 0);
    if (buffer_.size() > kMaxIdleBytes) buffer_ = {buffer_.data(), buffer_.data() + end_};
  }
  if (buffer_.size() - end_ < kMinSpace) buffer_.resize(2 * end_ + kMinSpace);
  return std::span(buffer_).subspan(end_);
}

std::span<std::byte> FrameReader::space_within_frame() {
  const std::span<std::byte> all = space();
  return all.first(std::min(all.size(), frame_size() - end_));
}

std::optional<Frame> FrameReader::next() {
  const std::size_t size = frame_size();
  if (end_ - begin_ < size) return std::nullopt;
  const auto frame = std::span(buffer_).subspan(std::exchange(begin_, begin_ + size), size);
  const auto channel = static_cast<Channel>(frame[kSizeBytes]);
  if (channel > Channel::last) throw wire::malformed("unknown channel");
  return Frame{.channel = channel, .payload = frame.subspan(kHeaderBytes)};
}

std::size_t FrameReader::frame_size() const {
  if (end_ - begin_ < kHeaderBytes) return kHeaderBytes;
  const std::size_t payload =
      boost::endian::load_little_u32(reinterpret_cast<const unsigned char*>(&buffer_[begin_]));
  if (payload > max_payload_) throw wire::malformed(concat("it claims ", payload, " bytes"));
  return kHeaderBytes + payload;
}

}  // namespace roundel::net
