#include "base/descriptor.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <utility>

#include "base/limits.h"

namespace roundel {
namespace {

constexpr auto kKindNames = std::to_array<std::string_view>(
    {"allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "reduce", "gather",
     "scatter", "barrier", "send/recv", "add_process_set", "remove_process_set", "new group",
     "reset", "join"});
static_assert(kKindNames.size() == static_cast<std::size_t>(Kind::last) + 1);

constexpr auto kOpNames = std::to_array<std::string_view>(
    {"Average", "Sum", "Adasum", "Min", "Max", "Product", "BitAnd", "BitOr", "BitXor"});
static_assert(kOpNames.size() == static_cast<std::size_t>(ReduceOp::last) + 1);

std::size_t bytes_of(DType dtype, std::span<const std::int64_t> extents) {
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t extent : extents) bytes *= static_cast<std::size_t>(extent);
  return bytes;
}

/// The kind and name by which an operation is matched.
std::pair<Kind, std::string_view> paired_as(const Descriptor& descriptor) {
  const Kind kind = descriptor.kind;
  const bool is_in_order =
      is_group(descriptor.set) || (descriptor.name.empty() && moves_data(kind));
  if (is_collective(kind) && is_in_order) return {Kind::allreduce, {}};
  return {kind, descriptor.name};
}

/// Returns the sender and receiver of a send_recv, and two zeros for any other kind.
std::pair<Rank, Rank> ends_of(const Descriptor& descriptor) {
  if (descriptor.kind != Kind::send_recv || descriptor.members.empty()) return {};
  return {descriptor.root, descriptor.receiver()};
}

}  // namespace

std::string to_text(Kind kind) {
  return std::string(kKindNames.at(static_cast<std::size_t>(kind)));
}

std::string to_text(ReduceOp op) {
  return std::string(kOpNames.at(static_cast<std::size_t>(op)));
}

std::string to_text(Device device) {
  return device == Device::cuda ? "CUDA" : "CPU";
}

void TensorType::check() const {
  if (shape.size() > limits::kDimensions) throw invalid_argument("too many dimensions");
  // The limit keeps the size of an allgather from every rank from overflowing. Empty extents count
  // as 1, because other ranks may contribute rows there.
  constexpr std::size_t kMaxBytes = (std::size_t{1} << 62) / limits::kRanks;
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t extent : shape) {
    if (extent < 0) throw invalid_argument("shape ", bracketed(shape), " is negative");
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes) ||
        bytes > kMaxBytes) {
      throw invalid_argument("shape ", bracketed(shape), " is too large");
    }
  }
}

std::size_t TensorType::bytes() const {
  return bytes_of(dtype, shape);
}

std::size_t TensorType::row_bytes() const {
  return bytes_of(dtype, std::span(shape).subspan(1));
}

void Descriptor::check() const {
  if (name.size() > limits::kNameBytes) throw invalid_argument("a name is too long");
  if (tensors.size() > limits::kGroupTensors) throw invalid_argument("a group is too large");
}

std::size_t Descriptor::bytes() const {
  std::size_t total = 0;
  for (const TensorType& type : tensors) total += type.bytes();
  return total;
}

std::size_t Descriptor::hash() const {
  std::size_t hash = std::hash<std::string>()(name);
  const auto mix = [&](auto value) { hash = hash * 31 + static_cast<std::size_t>(value); };
  mix(kind);
  mix(set);
  mix(root);
  for (const TensorType& type : tensors) std::ranges::for_each(type.shape, mix);
  std::ranges::for_each(splits, mix);
  std::ranges::for_each(members, mix);
  // Most extents are multiples of a power of two, so mix the high bits into the low ones.
  return hash ^ ((hash * 0x9E37'79B9'7F4A'7C15U) >> 32U);
}

std::string Descriptor::label() const {
  const auto [sender, receiver] = ends_of(*this);
  std::string way;
  if (sender != receiver) way = concat(" from rank ", sender, " to rank ", receiver);
  if (is_from_any_rank()) way = concat(" from any rank to rank ", receiver);
  if (!name.empty()) return concat(kind, " \"", escape_controls(name), "\"", way);
  return concat(moves_data(kind) ? "unnamed " : "", kind, way);
}

std::size_t PairingKey::operator()(const SharedDescriptor& descriptor) const {
  const auto [kind, name] = paired_as(*descriptor);
  const std::size_t place = static_cast<std::size_t>(descriptor->set) * kKindNames.size() +
                            static_cast<std::size_t>(kind);
  const auto [sender, receiver] = ends_of(*descriptor);
  const std::size_t way =
      static_cast<std::size_t>(sender) * limits::kRanks + static_cast<std::size_t>(receiver);
  return std::hash<std::string_view>()(name) + place + way * kKindNames.size();
}

bool PairingKey::operator()(const SharedDescriptor& left, const SharedDescriptor& right) const {
  if (left == right) return true;
  return left->set == right->set && paired_as(*left) == paired_as(*right) &&
         ends_of(*left) == ends_of(*right) &&
         (left->kind != Kind::add_group || left->members == right->members);
}

}  // namespace roundel
