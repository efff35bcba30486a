#pragma once

#include <variant>
#include <vector>

#include "base/descriptor.h"
#include "base/time.h"

// What rank 0 notes for the timeline and the report. All times are by its own clock.
namespace roundel::profiling {

struct Arrival {
  Rank rank = 0;
  Clock::time_point time;
};

/// All members have submitted an operation.
struct Negotiated {
  SharedDescriptor operation;
  /// Not empty.
  std::vector<Arrival> arrivals;
};

/// Rank 0 has moved a batch's data, or queued it on its GPU.
struct Transferred {
  std::vector<SharedDescriptor> operations;
  Clock::time_point start;
  Clock::time_point end;
};

using Event = std::variant<Negotiated, Transferred>;

/// Its name, or else what it is. Sends of one name differ by their ends.
inline std::string title_of(const Descriptor& operation) {
  return operation.name.empty() || operation.kind == Kind::send_recv ? operation.label()
                                                                     : operation.name;
}

}  // namespace roundel::profiling
