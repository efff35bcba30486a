#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "base/batch.h"
#include "base/error.h"

// What a member asks of the engine around it.
namespace roundel {

/// Completes an operation that moves no data, or none any more.
struct Finish {
  OperationId id{};
  /// A new process set's public id, whether a reset has undone an abort, or who joined last.
  std::int32_t value = 0;
};

struct Fail {
  std::vector<OperationId> ids;
  Error error;
};

/// The one action that does not wait its turn: the batches before it fail, running or not.
struct Interrupt {
  Error error;
};

/// Asks for a call of `ControllerClient::drained` once all earlier actions are done.
enum class Drain : std::uint8_t { after_abort, after_shutdown };

/// To be carried out in order. Each submitted ticket is in exactly one `Batch`, `Finish` or `Fail`.
using Action = std::variant<Batch, Finish, Fail, Interrupt, Drain>;

}  // namespace roundel
