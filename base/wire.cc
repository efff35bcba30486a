#include "base/wire.h"

#include <bit>
#include <cmath>

#include "base/limits.h"

namespace roundel::wire {
namespace {

/// Reals are factors, and most are 1. They travel as the bits in which they differ from that.
constexpr auto kUsualReal = std::bit_cast<std::uint64_t>(1.0);

}  // namespace

Error malformed(std::string_view flaw) {
  return {ErrorCode::system, concat("malformed message: ", flaw)};
}

void Writer::varint(std::uint64_t value) {
  for (; value >= 0x80; value >>= 7U) bytes_.push_back(static_cast<std::byte>(value | 0x80U));
  bytes_.push_back(static_cast<std::byte>(value));
}

void Writer::real(double value) {
  varint(std::bit_cast<std::uint64_t>(value) ^ kUsualReal);
}

void Writer::blob(std::span<const std::byte> bytes) {
  number(bytes.size());
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
}

void Writer::tensor_type(const TensorType& type) {
  number(type.dtype);
  numbers(type.shape);
}

void Writer::descriptor(const Descriptor& descriptor) {
  number(descriptor.kind);
  number(descriptor.set);
  text(descriptor.name);
  number(descriptor.tensors.size());
  for (const TensorType& type : descriptor.tensors) tensor_type(type);
  number(descriptor.device);
  number(descriptor.reduction.op);
  real(descriptor.reduction.prescale);
  real(descriptor.reduction.postscale);
  number(descriptor.root);
  numbers(descriptor.splits);
  numbers(descriptor.members);
}

void Writer::error(const Error& error) {
  number(error.code());
  text(error.what());
  numbers(error.ranks());
}

std::span<const std::byte> Reader::take(std::size_t size) {
  if (size > rest_.size()) throw malformed("it ends too early");
  const auto taken = rest_.first(size);
  rest_ = rest_.subspan(size);
  return taken;
}

std::uint64_t Reader::varint(std::uint64_t most) {
  std::uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = std::to_integer<std::uint64_t>(take(1).front());
    if (shift == 63 && byte > 1) break;
    value |= (byte & 0x7FU) << shift;
    if (byte < 0x80) {
      if (value > most) break;
      return value;
    }
  }
  throw malformed("a number is out of range");
}

std::size_t Reader::length(std::size_t most) {
  const auto length = number<std::size_t>(most);
  if (length > rest_.size()) throw malformed("it ends too early");
  return length;
}

double Reader::real() {
  const auto value = std::bit_cast<double>(number<std::uint64_t>() ^ kUsualReal);
  if (!std::isfinite(value)) throw malformed("a factor is not finite");
  return value;
}

std::span<const std::byte> Reader::blob() {
  return take(length());
}

std::string Reader::text() {
  const auto bytes = blob();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

TensorType Reader::tensor_type() {
  TensorType type{.dtype = number<DType>(), .shape = numbers<std::int64_t>()};
  if (type.shape.size() > limits::kDimensions) throw malformed("too many dimensions");
  type.check();
  return type;
}

Descriptor Reader::descriptor() {
  Descriptor descriptor;
  descriptor.kind = number<Kind>();
  descriptor.set = number<SetId>();
  descriptor.name = text();
  if (descriptor.name.size() > limits::kNameBytes) throw malformed("a name is too long");
  descriptor.tensors.resize(length(limits::kGroupTensors));
  for (TensorType& type : descriptor.tensors) type = tensor_type();
  descriptor.device = number<Device>();
  descriptor.reduction = {.op = number<ReduceOp>(), .prescale = real(), .postscale = real()};
  descriptor.root = number<Rank>();
  descriptor.splits = numbers<std::int64_t>();
  descriptor.members = numbers<Rank>();
  return descriptor;
}

Error Reader::error() {
  const auto code = number<ErrorCode>();
  if (code < ErrorCode::invalid_argument) throw malformed("an error has no code");
  const std::string message = text();
  return {code, message, numbers<Rank>()};
}

}  // namespace roundel::wire
