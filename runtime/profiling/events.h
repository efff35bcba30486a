#pragma once

#include <variant>
#include <vector>

#include "base/descriptor.h"
#include "base/time.h"

// The events that rank 0 records for the timeline and the report. All times are by its own clock.
namespace roundel::profiling {

struct Arrival {
  Rank rank = 0;
  Clock::time_point time;
};

/// All members have submitted an operation.
struct Negotiated {
  SharedDescriptor operation;
  /// When each member submitted it. Never empty.
  std::vector<Arrival> arrivals;
};

/// Rank 0 has moved a batch's data, or queued it on its GPU.
struct Transferred {
  std::vector<SharedDescriptor> operations;
  Clock::time_point start;
  Clock::time_point end;
};

/// A reduction of gradients has had a result that is NaN or infinite.
struct NotFinite {
  /// The ranks whose own gradients were not finite.
  std::vector<Rank> sources;
};

using Event = std::variant<Negotiated, Transferred, NotFinite>;

/// Returns the operation's name, or its label if it is unnamed. A send always gets its label, which
/// tells apart sends of one name between different ranks.
inline std::string title_of(const Descriptor& operation) {
  return operation.name.empty() || operation.kind == Kind::send_recv ? operation.label()
                                                                     : operation.name;
}

}  // namespace roundel::profiling
