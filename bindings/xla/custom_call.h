#pragma once

#include <roundel.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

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
};

/// Blocks until the results are written. Throws `Failure`.
void run_collective(const CustomCall& call);

/// Like `run_collective`. The operands are the learning rates, the gradients and the parameters.
void reduce_gradients(const CustomCall& call);

/// Throws a `Failure` for a call that the Python side has emitted wrongly.
[[noreturn]] void reject(const std::string& problem);

}  // namespace roundel::xla
