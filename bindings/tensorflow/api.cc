#include "bindings/tensorflow/api.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

namespace roundel::tf {
namespace {

/// Horovod reports a lost peer or a system error as UnknownError, which programs catch.
Code to_code(roundel_status status) {
  const bool is_unknown = status == ROUNDEL_PEER_LOST || status == ROUNDEL_SYSTEM_ERROR;
  return is_unknown ? Code::unknown : to_absl_code<Code>(status);
}

}  // namespace

void* find_symbol(const char* name) {
  // Which of the two libraries has a function depends on the TensorFlow version.
  for (const char* library : {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"}) {
    void* const handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    void* const address = ::dlsym(handle, name);
    ::dlclose(handle);
    if (address != nullptr) return address;
  }
  return nullptr;
}

Symbol::Symbol(const char* name) : address_(find_symbol(name)) {
  if (address_ == nullptr)
    throw OpError(Code::unknown, std::string("its libraries have no ") + name);
}

const Api& api() {
  static const Api functions;
  return functions;
}

OpError::OpError(const Failure& failure) : OpError(to_code(failure.status), failure.what()) {}

OpError OpError::current() try { throw; } catch (const OpError& error) {
  return error;
} catch (const Failure& failure) {
  return OpError(failure);
} catch (const std::exception& error) {
  return {Code::unknown, error.what()};
}

Owned<Status> OpError::status() const {
  Owned<Status> status(api().new_status());
  api().set_status(status.get(), code_, what());
  return status;
}

void check(const Status* status) {
  if (api().code(status) != Code::ok) throw OpError(api().code(status), api().message(status));
}

roundel_dtype to_dtype(DataType type) {
  // TensorFlow's DataType values, indexed by `roundel_dtype`.
  static constexpr std::array kNumbers{10, 6, 4, 5, 17, 3, 22, 9, 23, 19, 14, 1, 2, 8, 18};
  static_assert(kNumbers.size() == ROUNDEL_COMPLEX128 + 1);
  return static_cast<roundel_dtype>(std::ranges::find(kNumbers, static_cast<int>(type)) -
                                    kNumbers.begin());
}

}  // namespace roundel::tf
