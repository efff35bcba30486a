#include "runtime/gradients/guard.h"

namespace roundel::gradients {

std::string warning_for(const std::optional<Error>& error, GuardMode mode) {
  if (error && mode == GuardMode::raise) throw Error(*error);
  return error ? error->what() : "";
}

std::string Guard::check(Engine& engine, const Agreement& agreement, const StepState& state) {
  const Settings& settings = engine.job().settings;
  std::optional<Error> drift;
  if (settings.replica_check == GuardMode::off ||
      replica_check_.is_captured(engine, state.replicas)) {
    replica_check_.skip();
  } else {
    drift = replica_check_.check(engine, agreement, state.replicas);
  }
  const std::string first = warning_for(drift, settings.replica_check);
  const std::string second =
      warning_for(check_gradients(engine, agreement, state), settings.finite_check);
  return concat(first, first.empty() || second.empty() ? "" : "\n", second);
}

/// The inputs are still there, and all ranks have the same results. So a healthy step reads only
/// the results, and sends nothing.
std::optional<Error> Guard::check_gradients(Engine& engine, const Agreement& agreement,
                                            const StepState& state) {
  const GuardMode mode = engine.job().settings.finite_check;
  if (mode == GuardMode::off) return std::nullopt;
  bool has_bad_result = false;
  for (const ReducedGradient& each : state.gradients) {
    has_bad_result |= finite_check_.add_reduced({each.name, each.own_type, each.own},
                                                {each.name, each.result_type, each.result});
  }
  std::vector<Range> ranges(FiniteCheck::kWordCount);
  if (has_bad_result) ranges = agreement.compare(finite_check_.words());
  finite_check_.end_round(engine, agreement, ranges);
  return finite_check_.end_step(replica_check_.step(), state.is_loss_scaled, mode);
}

}  // namespace roundel::gradients
