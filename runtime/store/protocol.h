#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/descriptor.h"
#include "base/wire.h"

// The commands that ranks send to the store on rank 0, and its replies.
namespace roundel::store {

/// The values are those of `roundel_value_kind`.
enum class ValueKind : std::uint8_t { integer, bytes, text, array, last = array };

/// Every value is a dense tensor: an integer is an int64 scalar, and bytes and text are uint8.
struct Value {
  ValueKind kind{};
  TensorType type;
  wire::Bytes data;

  /// Names the type for error messages, such as "an int".
  [[nodiscard]] std::string description() const;
  /// Throws unless the type fits the kind, and the data's size fits the type.
  void check() const;
  static auto fields(auto& self) { return std::tie(self.kind, self.type, self.data); }
  bool operator==(const Value&) const = default;
};

enum class Verb : std::uint8_t { set, get, erase, add, compare_set, cancel, last = cancel };

struct Command {
  /// Chosen by the sender. A `cancel` has the id of the `get` that it cancels.
  std::uint64_t id = 0;
  Verb verb{};
  std::string key;
  std::optional<Value> value;
  /// compare_set: nothing means that the key must be missing.
  std::optional<Value> expected;

  /// How messages name the command, such as `store.get "step"`.
  [[nodiscard]] std::string label() const;
  static auto fields(auto& self) {
    return std::tie(self.id, self.verb, self.key, self.value, self.expected);
  }
};

struct Reply {
  std::uint64_t id = 0;
  /// erase, compare_set: whether it changed the store.
  bool changed = false;
  /// get: nothing if it was cancelled first.
  std::optional<Value> value;
  std::optional<Error> error;

  static auto fields(auto& self) { return std::tie(self.id, self.changed, self.error, self.value); }
};

/// Encodes `reply` as if it had `value`, but without the value's data, which must follow. The
/// replies to many ranks can then share that data.
wire::Bytes encode_without_data(const Reply& reply, const Value& value);

/// Reads only the id of an encoded `Command` or `Reply`.
inline std::uint64_t id_of(std::span<const std::byte> message) {
  return wire::decode<std::uint64_t>(message);
}

}  // namespace roundel::store
