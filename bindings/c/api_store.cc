// The C functions for the store.

#include <roundel.h>

#include <utility>

#include "bindings/c/arguments.h"
#include "bindings/c/process.h"
#include "bindings/c/status.h"

using namespace roundel;
using store::Verb;

namespace {

static_assert(ROUNDEL_VALUE_ARRAY == static_cast<int>(store::ValueKind::last));

/// A value returned to the caller, with the storage that it points into.
struct OwnedValue : roundel_value {
  store::Value owner;
};

store::Value to_value(const roundel_value& given) {
  if (given.kind < 0 || given.kind > ROUNDEL_VALUE_ARRAY) {
    throw invalid_argument("value kind ", given.kind, " is unknown");
  }
  const roundel_tensor tensor = read_versioned(&given.tensor, "the value's tensor");
  store::Value value{.kind = static_cast<store::ValueKind>(given.kind), .type = to_type(tensor)};
  const std::size_t size = value.type.bytes();
  if (size > limits::kStoreValueBytes) {
    throw invalid_argument("the value has ", size, " bytes; the limit is ",
                           limits::kStoreValueBytes);
  }
  value.data.resize(size);
  to_view(tensor, value.type).read(0, value.data);
  value.check();
  return value;
}

roundel_value* to_c(store::Reply reply) {
  if (!reply.value) throw wire::malformed("a reply lacks its value");
  auto* const value = new OwnedValue{{}, std::move(*reply.value)};
  value->kind = static_cast<roundel_value_kind>(value->owner.kind);
  value->tensor = roundel::to_c(value->owner.type, value->owner.data.data());
  return value;
}

struct Operands {
  const roundel_value* value = nullptr;
  const roundel_value* expected = nullptr;
  Timeout timeout;
};

store::Reply call(Verb verb, const char* key, const Operands& operands) {
  store::Command command{.verb = verb,
                         .key = std::string(to_name(&required(key, "key"), "the key"))};
  try {
    if (operands.value != nullptr) command.value = to_value(*operands.value);
    if (operands.expected != nullptr) command.expected = to_value(*operands.expected);
  } catch (const Error& error) {
    throw error.about(command.label(), command.key);
  }
  return Process::instance().engine()->store().call(std::move(command), operands.timeout);
}

}  // namespace

roundel_status roundel_store_set(const char* key, const roundel_value* value) {
  return guarded([&] { call(Verb::set, key, {.value = &required(value, "value")}); });
}

roundel_status roundel_store_get(const char* key, double timeout, roundel_value** value) {
  return guarded([&] {
    roundel_value*& result = required(value, "value");
    result = to_c(call(Verb::get, key, {.timeout = to_timeout(timeout)}));
  });
}

roundel_status roundel_store_delete(const char* key, int* existed) {
  return guarded([&] {
    const bool changed = call(Verb::erase, key, {}).changed;
    if (existed != nullptr) *existed = changed ? 1 : 0;
  });
}

roundel_status roundel_store_add(const char* key, const roundel_value* delta, roundel_value** sum) {
  return guarded([&] {
    store::Reply reply = call(Verb::add, key, {.value = &required(delta, "delta")});
    if (sum != nullptr) *sum = to_c(std::move(reply));
  });
}

roundel_status roundel_store_compare_set(const char* key, const roundel_value* expected,
                                         const roundel_value* value, int* wrote) {
  return guarded([&] {
    int& result = required(wrote, "wrote");
    const Operands operands{.value = &required(value, "value"), .expected = expected};
    result = call(Verb::compare_set, key, operands).changed ? 1 : 0;
  });
}

void roundel_value_free(roundel_value* value) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): `to_c` made it.
  delete static_cast<OwnedValue*>(value);
}
