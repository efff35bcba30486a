#pragma once

#include <memory>

#include "bindings/common/error.h"
#include "third_party/tf_api.h"

// Calls TensorFlow's C API, and converts errors and dtypes between that API and Roundel's.
namespace roundel::tf {

/// Returns null if the loaded TensorFlow has no such function.
void* find_symbol(const char* name);

/// Looks the functions up on first use. Throws if one is missing.
const Api& api();

struct Delete {
  void operator()(Status* status) const { api().delete_status(status); }
  void operator()(Tensor* tensor) const { api().delete_tensor(tensor); }
  void operator()(Shape* shape) const { api().delete_shape(shape); }
};
template <typename Object>
using Owned = std::unique_ptr<Object, Delete>;

/// An op's error, with a TensorFlow status code.
class OpError : public std::runtime_error {
 public:
  OpError(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  explicit OpError(const Failure& failure);

  /// Converts the exception that is being handled.
  static OpError current();

  [[nodiscard]] Code code() const { return code_; }
  [[nodiscard]] Owned<Status> status() const;

 private:
  Code code_;
};

/// Throws an `OpError` unless the status is OK.
void check(const Status* status);

/// Calls a function of `api()` whose last argument is a status, and throws if it fails.
template <typename Result, typename... Parameters, typename... Arguments>
Result checked(Result (*function)(Parameters...), Arguments... arguments) {
  const Owned<Status> status(api().new_status());
  if constexpr (std::is_void_v<Result>) {
    function(arguments..., status.get());
    check(status.get());
  } else {
    Result result = function(arguments..., status.get());
    check(status.get());
    return result;
  }
}

roundel_dtype to_dtype(DataType type);

}  // namespace roundel::tf
