#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/descriptor.h"
#include "base/wire.h"

// What ranks ask of the store on rank 0, and what it answers.
namespace roundel::store {

/// The values are those of `roundel_value_kind`.
enum class ValueKind : std::uint8_t { integer, bytes, text, array, last = array };

/// Every value is a dense tensor: an integer is an int64 scalar, and bytes and text are uint8.
struct Value {
  ValueKind kind{};
  TensorType type;
  wire::Bytes data;

  /// "an int", "a float32 array of shape [3]"
  [[nodiscard]] std::string description() const;
  /// Throws unless the type fits the kind, and the data's size fits the type.
  void check() const;
  static auto fields(auto& self) { return std::tie(self.kind, self.type, self.data); }
  bool operator==(const Value&) const = default;
};

enum class Verb : std::uint8_t { set, get, erase, add, compare_set, cancel, last = cancel };

struct Command {
  /// The sender's number for it. A `cancel` has that of the `get` which it ends.
  std::uint64_t id = 0;
  Verb verb{};
  std::string key;
  std::optional<Value> value;
  /// compare_set: nothing means that the key must be missing.
  std::optional<Value> expected;

  /// `store.get "step"`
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

  static auto fields(auto& self) { return std::tie(self.id, self.changed, self.value, self.error); }
};

}  // namespace roundel::store
