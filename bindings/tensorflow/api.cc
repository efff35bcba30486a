#include "third_party/tf_api.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

namespace roundel::tf {
namespace {

Code to_code(roundel_status status) {
  switch (status) {
    case ROUNDEL_INVALID_ARGUMENT: return Code::invalid_argument;
    case ROUNDEL_NOT_INITIALIZED:
    case ROUNDEL_MISMATCH:
    case ROUNDEL_DEADLOCK: return Code::failed_precondition;
    case ROUNDEL_TIMEOUT: return Code::deadline_exceeded;
    case ROUNDEL_ABORTED: return Code::aborted;
    case ROUNDEL_INTERRUPTED: return Code::cancelled;
    default: return Code::unknown;
  }
}

void* find_symbol(const char* name) {
  // Functions have moved between the two from version to version.
  for (const char* library : {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"}) {
    void* const handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    void* const address = ::dlsym(handle, name);
    ::dlclose(handle);
    if (address != nullptr) return address;
  }
  throw Failure(Code::unknown, std::string("its libraries have no ") + name);
}

}  // namespace

Symbol::Symbol(const char* name) : address_(find_symbol(name)) {}

const Api& api() {
  static const Api functions;
  return functions;
}

Failure::Failure(const roundel_error& error) : Failure(to_code(error.status), error.message) {}

Failure Failure::current() try { throw; } catch (const Failure& failure) {
  return failure;
} catch (const std::exception& error) {
  return {Code::unknown, error.what()};
}

Owned<Status> Failure::status() const {
  Owned<Status> status(api().new_status());
  api().set_status(status.get(), code_, what());
  return status;
}

void check(const Status* status) {
  if (api().code(status) != Code::ok) throw Failure(api().code(status), api().message(status));
}

void check(roundel_status status) {
  if (status != ROUNDEL_OK) throw Failure(*roundel_last_error());
}

roundel_dtype to_dtype(DataType type) {
  // TensorFlow's number for each dtype of roundel.h, in that order.
  static constexpr std::array kNumbers{10, 6, 4, 5, 17, 3, 22, 9, 23, 19, 14, 1, 2, 8, 18};
  static_assert(kNumbers.size() == ROUNDEL_COMPLEX128 + 1);
  return static_cast<roundel_dtype>(std::ranges::find(kNumbers, static_cast<int>(type)) -
                                    kNumbers.begin());
}

}  // namespace roundel::tf
