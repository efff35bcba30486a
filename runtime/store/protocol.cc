#include "runtime/store/protocol.h"

#include <array>

namespace roundel::store {

std::string Value::description() const {
  switch (kind) {
    case ValueKind::integer: return "an int";
    case ValueKind::bytes: return "bytes";
    case ValueKind::text: return "a str";
    case ValueKind::array: break;
  }
  return concat("an array of ", type.dtype, " with shape ", bracketed(type.shape));
}

void Value::check() const {
  const bool is_int64 = type == TensorType{.dtype = DType::int64};
  const bool is_string = type.dtype == DType::uint8 && type.shape.size() == 1;
  const bool fits = kind == ValueKind::array || (kind == ValueKind::integer ? is_int64 : is_string);
  if (!fits || data.size() != type.bytes()) {
    throw invalid_argument("the tensor is not ", description());
  }
}

std::string Command::label() const {
  constexpr auto kNames =
      std::to_array<std::string_view>({"set", "get", "delete", "add", "compare_set", "get"});
  return concat("store.", kNames.at(static_cast<std::size_t>(verb)), " \"", key, "\"");
}

wire::Bytes encode_without_data(const Reply& reply, const Value& value) {
  wire::Bytes bytes;
  constexpr bool kHasValue = true;
  wire::Writer(bytes).write(reply.id, reply.changed, reply.error, kHasValue, value.kind, value.type,
                            value.data.size());
  return bytes;
}

}  // namespace roundel::store
