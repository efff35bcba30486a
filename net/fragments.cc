#include "net/fragments.h"

#include <algorithm>
#include <new>
#include <utility>

namespace roundel::net {

wire::Bytes BulkMessage::joined() const {
  wire::Bytes bytes = head;
  if (body) bytes.insert(bytes.end(), body->begin(), body->end());
  return bytes;
}

Fragmenter::Fragmenter(Channel channel, BulkMessage message)
    : channel_(channel), message_(std::move(message)) {}

Frame Fragmenter::next() {
  if (!std::exchange(has_begun_, true)) {
    if (message_.size() > kFragmentBytes) {
      wire::Writer(first_payload_).write(channel_, message_.size());
      return {Channel::fragment, first_payload_};
    }
    offset_ = message_.size();
    first_payload_ = message_.joined();
    return {channel_, first_payload_};
  }
  const std::span<const std::byte> head = message_.head;
  const auto rest = offset_ < head.size()
                        ? head.subspan(offset_)
                        : std::span(*message_.body).subspan(offset_ - head.size());
  const auto fragment = rest.first(std::min(rest.size(), kFragmentBytes));
  offset_ += fragment.size();
  return {Channel::fragment, fragment};
}

std::optional<Reassembler::Message> Reassembler::add(std::span<const std::byte> fragment) {
  if (missing_bytes_ == 0) {
    wire::Reader reader(fragment);
    message_.channel = reader.read<Channel>();
    missing_bytes_ = reader.read_at_most(max_message_bytes_);
    try {
      // Growing would copy the message on the control thread. The pages stay unused until filled.
      message_.bytes.reserve(missing_bytes_);
    } catch (const std::bad_alloc&) {
      message_.is_truncated = true;
    }
    return std::nullopt;
  }
  if (fragment.size() > missing_bytes_) throw wire::malformed("a fragment is too long");
  missing_bytes_ -= fragment.size();
  if (message_.is_truncated) {
    fragment = fragment.first(std::min(fragment.size(), kKeptBytes - message_.bytes.size()));
  }
  message_.bytes.insert(message_.bytes.end(), fragment.begin(), fragment.end());
  return missing_bytes_ == 0 ? std::optional(std::exchange(message_, {})) : std::nullopt;
}

}  // namespace roundel::net
