#include <cstring>
#include <utility>

#include "bindings/python/native/functions.h"
#include "bindings/python/native/tensors.h"

namespace roundel::python {
namespace {

/// Builds a `roundel_value` from Python's `(kind, view)`. None becomes null.
class Value {
 public:
  explicit Value(PyObject* tuple) : is_none_(tuple == Py_None) {
    if (is_none_) return;
    tensors_.add(item(tuple, 1));
    if (tensors_.gpu()) {
      PyErr_SetString(PyExc_ValueError, "the store takes no tensor on a GPU; move it to the CPU");
      throw PythonError();
    }
    value_ = {.kind = to_int32(item(tuple, 0), "a kind"), .tensor = tensors_.finish().front()};
  }

  [[nodiscard]] const roundel_value* get() const { return is_none_ ? nullptr : &value_; }

 private:
  bool is_none_;
  Tensors tensors_;
  roundel_value value_{};
};

/// Runs a call that produces a value, and returns a copy as `(kind, (buffer, dtype, shape))`.
template <typename Call>
Ref fetch(Module& module, Call call) {
  roundel_value* result = nullptr;
  const roundel_status status = without_gil([&] { return call(&result); });
  const std::unique_ptr<roundel_value, void (*)(roundel_value*)> value(result, &roundel_value_free);
  check(status);
  Block block(value->tensor);
  if (block.data() == nullptr) throw std::bad_alloc();
  if (block.size() != 0) std::memcpy(block.data(), value->tensor.data, block.size());
  const Ref tensor = std::move(block).into_python(module.buffer_type.get());
  return own(Py_BuildValue("iO", value->kind, tensor.get()));
}

}  // namespace

Ref store_set(Module& /*module*/, Arguments arguments) {
  const char* const key = to_text(arguments[0], "key");
  const Value value(arguments[1]);
  check(without_gil([&] { return roundel_store_set(key, value.get()); }));
  return share(Py_None);
}

Ref store_get(Module& module, Arguments arguments) {
  const char* const key = to_text(arguments[0], "key");
  const double timeout = to_timeout(arguments[1]);
  return fetch(module, [=](roundel_value** out) { return roundel_store_get(key, timeout, out); });
}

Ref store_delete(Module& /*module*/, Arguments arguments) {
  const char* const key = to_text(arguments[0], "key");
  int existed = 0;
  check(without_gil([&] { return roundel_store_delete(key, &existed); }));
  return own(PyBool_FromLong(existed));
}

Ref store_add(Module& module, Arguments arguments) {
  const char* const key = to_text(arguments[0], "key");
  const Value delta(arguments[1]);
  return fetch(module,
               [&](roundel_value** sum) { return roundel_store_add(key, delta.get(), sum); });
}

Ref store_compare_set(Module& /*module*/, Arguments arguments) {
  const char* const key = to_text(arguments[0], "key");
  const Value expected(arguments[1]);
  const Value value(arguments[2]);
  int wrote = 0;
  check(without_gil(
      [&] { return roundel_store_compare_set(key, expected.get(), value.get(), &wrote); }));
  return own(PyBool_FromLong(wrote));
}

}  // namespace roundel::python
