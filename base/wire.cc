#include "base/wire.h"

#include <bit>
#include <cmath>

namespace roundel::wire {
namespace {

/// Reals are scale factors, and most are 1. XOR with 1.0 makes that case take one byte.
constexpr auto kUsualReal = std::bit_cast<std::uint64_t>(1.0);

}  // namespace

Error malformed(std::string_view flaw) {
  return {ErrorCode::system, concat("malformed message: ", flaw)};
}

void Writer::put(double real) {
  put_varint(std::bit_cast<std::uint64_t>(real) ^ kUsualReal);
}

void Writer::put(const Error& error) {
  write(error.code(), std::string(error.what()), error.ranks());
}

void Writer::put(const Descriptor& descriptor) {
  put_fields(descriptor);
}

void Writer::put_varint(std::uint64_t value) {
  for (; value >= 0x80; value >>= 7U) bytes_.push_back(static_cast<std::byte>(value | 0x80U));
  bytes_.push_back(static_cast<std::byte>(value));
}

void Writer::put_blob(std::span<const std::byte> bytes) {
  put(bytes.size());
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
}

void Reader::get(double& real) {
  real = std::bit_cast<double>(read<std::uint64_t>() ^ kUsualReal);
  if (!std::isfinite(real)) throw malformed("a factor is not finite");
}

void Reader::get(Bytes& bytes) {
  const auto blob = take(get_length());
  bytes.assign(blob.begin(), blob.end());
}

void Reader::get(Error& error) {
  const auto code = read<ErrorCode>();
  if (code < ErrorCode::invalid_argument) throw malformed("an error has no code");
  const auto message = read<std::string>();
  error = Error(code, message, read<std::vector<Rank>>());
}

std::uint64_t Reader::get_varint(std::uint64_t max) {
  std::uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = std::to_integer<std::uint64_t>(take(1).front());
    if (shift == 63 && byte > 1) break;
    value |= (byte & 0x7FU) << shift;
    if (byte < 0x80) {
      if (value > max) break;
      return value;
    }
  }
  throw malformed("a number is out of range");
}

std::size_t Reader::get_length() {
  const auto length = read<std::size_t>();
  if (length > rest_.size()) throw malformed("it ends too early");
  return length;
}

std::span<const std::byte> Reader::take(std::size_t size) {
  if (size > rest_.size()) throw malformed("it ends too early");
  const auto taken = rest_.first(size);
  rest_ = rest_.subspan(size);
  return taken;
}

}  // namespace roundel::wire
