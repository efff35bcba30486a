#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/settings.h"
#include "process_sets/registry.h"

namespace roundel::simulation {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  template <typename Integer>
  Integer below(Integer end) {
    return static_cast<Integer>(engine_() % static_cast<std::uint64_t>(end));
  }
  bool one_in(int chances) { return below(chances) == 0; }

 private:
  std::mt19937_64 engine_;
};

/// Nothing for success.
using Outcome = std::optional<ErrorCode>;

/// One operation of the simulated job.
struct Planned {
  SharedDescriptor descriptor;
  /// This rank gives another dtype.
  std::optional<Rank> mismatching_rank;
  /// The allowed outcomes if no fault is injected. All ranks must get the same one.
  std::vector<Outcome> outcomes;
};

struct Step {
  enum class Verb : std::uint8_t {
    submit,
    cancel,
    /// Launches the CUDA plan that the operation has created.
    launch,
    /// Waits for the GPU and reports its log, as a barrier does first.
    verify_plans,
    wait_for_all,
    abort,
    reset,
    crash,
    freeze,
    leave
  };
  Verb verb{};
  /// For submit, cancel and launch.
  std::size_t operation = 0;
};

/// A random job: what each rank's program does, and what goes wrong.
struct Schedule {
  explicit Schedule(Random& random);

  Rank ranks;
  Settings settings;
  SetRegistry initial_sets;
  std::vector<Planned> operations;
  std::vector<std::vector<Step>> programs;
  /// The host of each rank. A job on several hosts has relays.
  std::vector<std::string> hosts;
  bool has_votes = false;
  bool has_abort = false;
  /// Whether a rank crashes or freezes.
  bool can_halt = false;
  /// The rank that crashes, freezes or leaves early.
  std::optional<Rank> victim;
  /// The rank that launches a different plan, or one launch too few.
  std::optional<Rank> deviant;
};

}  // namespace roundel::simulation
