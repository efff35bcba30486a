#pragma once

#include <span>

#include "bindings/python/native/block.h"
#include "bindings/python/native/tensors.h"
#include "third_party/dlpack.h"

namespace roundel::python {

/// A Python `Adapter`, as `roundel/_adapter.py` defines it, with its methods looked up once.
class Framework {
 public:
  explicit Framework(PyObject* adapter);

  /// The Python object that owns one of these, and back.
  static Ref into_python(std::unique_ptr<Framework> framework);
  static const Framework& from_python(PyObject* object);

  void describe(PyObject* tensor, bool to_be_overwritten, Tensors& into) const;
  [[nodiscard]] Ref memory_of(PyObject* tensor) const;
  void note_overwritten(PyObject* tensors) const;
  [[nodiscard]] Ref tensor_from(Block block, PyObject* buffer_type) const;
  [[nodiscard]] Ref tensor_from(std::span<const std::int64_t> splits) const;

  struct Stream {
    Ref object;
    void* handle = nullptr;
  };
  [[nodiscard]] Stream current_stream(std::int32_t gpu) const;
  /// A new tensor like this one, for use on the stream.
  [[nodiscard]] Ref empty_on(const Stream& stream, const roundel_tensor& like) const;

 private:
  bool describe_quickly(PyObject* tensor, Tensors& into) const;

  Ref view_;
  Ref memory_of_;
  Ref overwritten_;
  Ref from_block_;
  Ref from_splits_;
  Ref current_stream_;
  Ref empty_on_;

  /// If the framework's types have DLPack's table.
  dlpack::Describe describe_ = nullptr;
  Ref plain_types_;
  Ref is_lazy_;
};

}  // namespace roundel::python
