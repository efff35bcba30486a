#pragma once

#include <roundel.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/common/device_stream.h"
#include "bindings/common/request.h"

// Runs the collectives and the gradient reducer of a program that XLA has compiled. JAX and
// TensorFlow call through different interfaces of XLA, and each decodes its own into `CustomCall`.
namespace roundel::xla {

/// The values that were fixed when the program was traced. Throws `Failure` for a missing one.
class Attributes {
 public:
  virtual ~Attributes() = default;
  [[nodiscard]] virtual std::string text(std::string_view name) const = 0;
  [[nodiscard]] virtual std::int32_t integer(std::string_view name) const = 0;
  [[nodiscard]] virtual double real(std::string_view name) const = 0;
};

/// One run of a custom call. It is valid only on the thread that XLA called, until that returns.
struct CustomCall {
  /// Dense, and without the token that orders the call within its program.
  std::span<const roundel_tensor> operands;
  std::span<const roundel_tensor> results;
  const Attributes* attributes;
  /// Of all operands and results. For a GPU, it is `DeviceStream::of_cuda(stream)`.
  DeviceStream place;

  /// Returns the elements of a small operand, which are of type `T`. On a GPU, this waits for the
  /// stream.
  template <typename T>
  [[nodiscard]] std::vector<T> read(const roundel_tensor& operand) const {
    std::vector<T> values(dense_bytes(operand.dtype, shape_of(operand)) / sizeof(T));
    place.copy(values.data(), operand.data, values.size() * sizeof(T));
    return values;
  }

  /// Fills a small result from the host. On a GPU, this waits for the stream.
  void write(const roundel_tensor& result, std::span<const std::byte> bytes) const;
};

/// Blocks until the results are written, or on a GPU until later work on the stream may use them.
/// Throws `Failure`.
void run_collective(const CustomCall& call);

/// Like `run_collective`. The operands are the learning rates, the gradients and the parameters.
/// The program itself casts gradients that are to be compressed.
void reduce_gradients(const CustomCall& call);

/// Throws a `Failure` for a call that the Python side has emitted wrongly.
[[noreturn]] void reject(const std::string& problem);

}  // namespace roundel::xla
