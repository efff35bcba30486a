#include "ops/collectives/messages.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

/// For smaller pieces, the kernel's work for each costs more than a copy.
constexpr std::size_t kMinAveragePiece = std::size_t{8} << 10;

}  // namespace

Messages::Messages(const CollectiveContext& context, Tag tag)
    : context_(context),
      transport_(*context.fabric().network),
      tag_(tag),
      staging_(transport_.take_staging()) {}

Messages::~Messages() {
  const auto is_done = [](const Message& message) { return message.transfer.is_done; };
  if (!std::ranges::all_of(messages_, is_done)) transport_.abandon();
}

void Messages::send(std::size_t member, const BufferList& from) {
  if (from.size() == 0) return;
  Transfer& transfer = add(member, from.size()).transfer;
  if (!use_tensors(transfer, from)) use_staging(transfer, stage(from));
  transport_.send(transfer);
}

void Messages::receive(std::size_t member, BufferList into) {
  if (into.size() == 0) return;
  Message& message = add(member, into.size());
  if (!use_tensors(message.transfer, into)) {
    use_staging(message.transfer, allocate(into.size()));
    message.into = std::move(into);
  }
  transport_.receive(message.transfer);
}

std::span<const std::byte> Messages::stage(const BufferList& from) {
  const std::span<std::byte> copy = allocate(from.size());
  from.read(0, copy);
  return copy;
}

std::span<const std::byte> Messages::stage(std::span<const std::byte> from) {
  const std::span<std::byte> copy = allocate(from.size());
  kernels::copy(from, copy.data());
  return copy;
}

void Messages::send(std::size_t member, std::span<const std::byte> staged) {
  if (staged.empty()) return;
  Transfer& transfer = add(member, staged.size()).transfer;
  use_staging(transfer, staged);
  transport_.send(transfer);
}

void Messages::receive(std::size_t member, std::size_t size) {
  if (size == 0) return;
  Message& message = add(member, size);
  message.is_returned = true;
  use_staging(message.transfer, allocate(size));
  transport_.receive(message.transfer);
}

std::span<const Received> Messages::wait() {
  wait({});
  return received_;
}

std::optional<std::span<const Received>> Messages::wait(const std::function<bool()>& gives_up) {
  for (Message& message : messages_) {
    if (!transport_.wait(message.transfer, context_.on_wait(), gives_up)) return std::nullopt;
  }
  for (const auto& [transfer, member, into, is_returned] : messages_) {
    const auto* const data = static_cast<const std::byte*>(transfer.pieces.front().iov_base);
    if (into.size() != 0) into.write(0, {data, transfer.size});
    if (is_returned) received_.push_back({member, {data, transfer.size}});
  }
  return received_;
}

void Messages::clear() {
  messages_.clear();
  received_.clear();
  staged_bytes_ = 0;
}

Messages::Message& Messages::add(std::size_t member, std::size_t size) {
  return messages_.emplace_back(
      Transfer{.peer = context_.ranks()[member], .tag = tag_, .size = size}, member);
}

std::span<std::byte> Messages::allocate(std::size_t size) {
  const std::size_t offset = staged_bytes_;
  staged_bytes_ += count_parts(size, kCacheLine) * kCacheLine;
  if (staged_bytes_ > transport_.staging_bytes()) {
    throw Error(ErrorCode::system, "a step of a collective has outgrown its staging buffer");
  }
  return {staging_.get() + offset, size};
}

void Messages::use_staging(Transfer& transfer, std::span<const std::byte> bytes) const {
  std::byte* const data = staging_.get() + (bytes.data() - staging_.get());
  transfer.pieces.assign(1, {.iov_base = data, .iov_len = bytes.size()});
  transfer.staging = staging_;
}

bool Messages::use_tensors(Transfer& transfer, const BufferList& list) const {
  if (!transport_.releases_buffers_on_abandon()) return false;
  bool is_dense = true;
  list.for_each(list.whole(), [&](const TensorView& view, Range range, std::size_t /*done*/) {
    is_dense = is_dense && view.dense();
    if (is_dense) transfer.pieces.push_back({view.data() + range.offset, range.size});
  });
  return is_dense && (transfer.pieces.size() - 1) * kMinAveragePiece <= list.size();
}

}  // namespace roundel
