#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <vector>

#include "bindings/python/native/python.h"

namespace roundel::python {

/// Host memory for an output whose shape only the runtime knows. Any thread can allocate one
/// without the GIL, so the runtime never waits for the interpreter. Python takes it over without a
/// copy.
class Block {
 public:
  Block() = default;
  /// Uses only the dtype and shape of `like`. `data()` is null if the allocation fails.
  explicit Block(const roundel_tensor& like);

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Creates the Python type that `into_python` takes.
  static Ref make_type();
  /// Returns `(writable buffer, dtype, shape)`.
  Ref into_python(PyObject* type) &&;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  roundel_dtype dtype_ = 0;
  std::vector<std::int64_t> shape_;
  std::size_t size_ = 0;
  std::unique_ptr<void, Free> memory_;
};

}  // namespace roundel::python
