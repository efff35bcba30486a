#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/descriptor.h"
#include "base/error.h"

// The serializer for all binary messages. A struct lists what goes on the wire like this:
//
//   static auto fields(auto& self) { return std::tie(self.id, self.name); }
//
// A struct without members needs no list. If a struct has a `check()` method, the reader calls it.
//
// Numbers are LEB128 and never negative. Strings, lists and maps follow their length, and a variant
// follows its index. All processes of a job run the same version, so nothing here is versioned.

namespace roundel::wire {

using Bytes = std::vector<std::byte>;

/// An enum with an enumerator `last` is checked against it when read.
template <typename T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

template <typename T>
concept Struct = requires(T value) { T::fields(value); } || std::is_empty_v<T>;

Error malformed(std::string_view flaw);

/// Appends values to a buffer.
class Writer {
 public:
  explicit Writer(Bytes& bytes) : bytes_(bytes) {}

  template <typename... Values>
  void write(const Values&... values) {
    (put(values), ...);
  }

 private:
  void put(Number auto number) { put_varint(static_cast<std::uint64_t>(number)); }
  void put(double real);
  void put(const Bytes& bytes) { put_blob(bytes); }
  void put(const std::string& text) { put_blob(bytes_of(text)); }
  void put(const Error& error);
  /// Out of line, so that every small call runs one fully inlined copy.
  void put(const Descriptor& descriptor);

  template <Struct T>
  void put(const T& value) {
    if constexpr (!std::is_empty_v<T>) put_fields(value);
  }
  template <typename T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
  template <typename... Parameters>
  void put(const std::map<Parameters...>& entries) {
    put(entries.size());
    for (const auto& [key, value] : entries) write(key, value);
  }
  template <typename... Alternatives>
  void put(const std::variant<Alternatives...>& message) {
    put(message.index());
    std::visit([this](const auto& alternative) { this->put(alternative); }, message);
  }

  template <Struct T>
  void put_fields(const T& value) {
    std::apply([this](const auto&... field) { this->write(field...); }, T::fields(value));
  }
  void put_varint(std::uint64_t value);
  void put_blob(std::span<const std::byte> bytes);

  Bytes& bytes_;
};

/// Takes values from the front of a message. On any input, the reader stays within the message,
/// allocates in proportion to its size, and throws rather than return an invalid value.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  template <typename T>
  T read() {
    T value{};
    get(value);
    return value;
  }

  template <Number T>
  T read_at_most(T max) {
    return static_cast<T>(get_varint(static_cast<std::uint64_t>(max)));
  }

  /// Reads only a variant's index, and returns a default value of that alternative.
  template <typename Variant>
  Variant read_alternative() {
    Variant message;
    select(message);
    return message;
  }

 private:
  template <Number T>
  void get(T& number) {
    number = read_at_most(largest<T>());
  }
  void get(double& real);
  void get(Bytes& bytes);
  void get(std::string& text) { text = as_text(take(get_length())); }
  void get(Error& error);

  template <Struct T>
  void get(T& value) {
    if constexpr (!std::is_empty_v<T>) {
      std::apply([this](auto&... field) { (this->get(field), ...); }, T::fields(value));
    }
    if constexpr (requires { value.check(); }) value.check();
  }
  template <typename T>
  void get(std::optional<T>& value) {
    value = read<bool>() ? std::optional(read<T>()) : std::nullopt;
  }
  template <typename T>
  void get(std::vector<T>& items) {
    const std::size_t length = get_length();
    if constexpr (Number<T>) items.reserve(length);
    for (items.clear(); items.size() < length;) get(items.emplace_back());
  }
  template <typename Key, typename... Parameters>
  void get(std::map<Key, Parameters...>& entries) {
    for (std::size_t left = get_length(); left > 0; --left) get(entries[read<Key>()]);
  }
  template <typename... Alternatives>
  void get(std::variant<Alternatives...>& message) {
    select(message);
    std::visit([this](auto& alternative) { this->get(alternative); }, message);
  }

  template <typename... Alternatives>
  void select(std::variant<Alternatives...>& message) {
    std::size_t index = read_at_most(sizeof...(Alternatives) - 1);
    ((index-- == 0 ? void(message.template emplace<Alternatives>()) : void()), ...);
  }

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

  std::uint64_t get_varint(std::uint64_t max);
  /// Refuses a length that exceeds the rest of the message, since every item takes a byte or more.
  std::size_t get_length();
  std::span<const std::byte> take(std::size_t size);

  std::span<const std::byte> rest_;
};

template <typename Message>
Bytes encode(const Message& message) {
  Bytes bytes;
  Writer(bytes).write(message);
  return bytes;
}

template <typename Message>
Message decode(std::span<const std::byte> bytes) {
  return Reader(bytes).read<Message>();
}

}  // namespace roundel::wire
