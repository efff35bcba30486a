#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/descriptor.h"
#include "base/error.h"

// The encoding of control messages. Numbers are LEB128 and never negative; text, blobs and lists
// follow their length. All ranks of a job run the same version, so nothing here is versioned.
namespace roundel::wire {

using Bytes = std::vector<std::byte>;

template <typename T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

/// Appends values to a buffer.
class Writer {
 public:
  explicit Writer(Bytes& bytes) : bytes_(bytes) {}

  template <Number T>
  void number(T value) {
    varint(static_cast<std::uint64_t>(value));
  }

  template <Number T>
  void numbers(const std::vector<T>& values) {
    number(values.size());
    for (const T value : values) number(value);
  }

  void real(double value);
  void blob(std::span<const std::byte> bytes);
  void text(std::string_view text) { blob(bytes_of(text)); }
  void tensor_type(const TensorType& type);
  void descriptor(const Descriptor& descriptor);
  void error(const Error& error);

 private:
  void varint(std::uint64_t value);

  Bytes& bytes_;
};

/// Takes values from the front of a message. Whatever the bytes are, it reads only within them,
/// allocates in proportion to them, and throws `malformed` rather than return an invalid value.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  template <Number T>
  T number(T most = largest<T>()) {
    return static_cast<T>(varint(static_cast<std::uint64_t>(most)));
  }

  template <Number T>
  std::vector<T> numbers() {
    std::vector<T> values(length());
    for (T& value : values) value = number<T>();
    return values;
  }

  /// The length of a list, each of whose items takes a byte or more.
  std::size_t length(std::size_t most = largest<std::size_t>());
  double real();
  std::span<const std::byte> blob();
  std::string text();
  TensorType tensor_type();
  Descriptor descriptor();
  Error error();

 private:
  template <Number T>
  static constexpr T largest() {
    if constexpr (requires { T::last; }) {
      return T::last;
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(largest<std::underlying_type_t<T>>());
    } else {
      return std::numeric_limits<T>::max();
    }
  }

  std::uint64_t varint(std::uint64_t most);
  std::span<const std::byte> take(std::size_t size);

  std::span<const std::byte> rest_;
};

Error malformed(std::string_view flaw);

}  // namespace roundel::wire
