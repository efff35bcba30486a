#pragma once

#include <span>

#include "bindings/python/native/block.h"
#include "bindings/python/native/tensors.h"
#include "third_party/dlpack.h"

namespace roundel::python {

/// Calls a Python `Adapter` (see `roundel/_adapter.py`), whose methods it looks up only once. All
/// methods need the GIL.
class Framework {
 public:
  explicit Framework(PyObject* adapter);

  /// Wrap a `Framework` in a capsule that owns it, and unwrap it again.
  static Ref into_python(std::unique_ptr<Framework> framework);
  static const Framework& from_python(PyObject* object);

  void describe(PyObject* tensor, bool to_be_overwritten, Tensors& into) const;
  [[nodiscard]] Ref memory_of(PyObject* tensor) const;
  void mark_overwritten(PyObject* tensors) const;
  [[nodiscard]] Ref tensor_from(Block block, PyObject* buffer_type) const;
  [[nodiscard]] Ref tensor_from(std::span<const std::int64_t> splits) const;

  struct Stream {
    Ref object;
    void* handle = nullptr;
  };
  [[nodiscard]] Stream current_stream(std::int32_t gpu) const;
  /// The stream on which the memory from `empty_on` becomes usable.
  [[nodiscard]] void* allocation_stream(std::int32_t gpu) const;
  /// Allocates a GPU tensor with the dtype and shape of `like`, for use on `stream`.
  [[nodiscard]] Ref empty_on(const Stream& stream, const roundel_tensor& like) const;

 private:
  bool describe_by_dlpack(PyObject* tensor, Tensors& into) const;

  Ref view_;
  Ref memory_of_;
  Ref overwritten_;
  Ref from_block_;
  Ref from_splits_;
  Ref current_stream_;
  Ref allocation_stream_;
  Ref empty_on_;

  /// Null unless the framework's tensor type supports DLPack's C exchange API.
  dlpack::Describe describe_ = nullptr;
  Ref plain_types_;
  Ref is_lazy_;
};

}  // namespace roundel::python
