#pragma once

#include <roundel.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace roundel::xla {

/// A `roundel_error` that owns what it says.
struct Failure : std::runtime_error {
  Failure(roundel_status cause, const std::string& message, std::string operation = {})
      : std::runtime_error(message), status(cause), name(std::move(operation)) {}
  explicit Failure(const roundel_error& error) : Failure(error.status, error.message, error.name) {
    ranks.assign(error.ranks, error.ranks + error.rank_count);
  }

  roundel_status status;
  std::string name;
  std::vector<std::int32_t> ranks;
};

/// XLA passes on only the message. This leaves the rest where Python finds it, and has Python raise
/// what a signal handler has raised if that was the cause. Any thread may call it.
void tell_python(const Failure& failure);

}  // namespace roundel::xla
