#pragma once

#include <roundel.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "bindings/common/device_stream.h"
#include "bindings/common/error.h"
#include "bindings/common/interrupt.h"

// Runs the guards from a node of TensorFlow or XLA.
namespace roundel {

/// A graph may outlive the Python objects that made it, so it names a guard by a number.
inline roundel_guard* guard_numbered(std::int64_t number) {
  static auto& guards = *new std::map<std::int64_t, roundel_guard*>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  roundel_guard*& guard = guards[number];
  if (guard == nullptr) throw_if_failed(roundel_guard_create(&guard));
  return guard;
}

/// The step that an optimizer is about to take. `roundel/_graph_step.py` writes the layout.
struct GraphStep {
  /// 0 if there is no step to check.
  std::int64_t guard = 0;
  bool is_loss_scaled = false;
  std::span<const double> learning_rates;
  /// A line for each parameter: "w" if it is whole or "p" for this step's part, and then its name.
  std::string layout;
  std::span<const roundel_tensor> parameters;
  DeviceStream place;
  /// Replaces `learning_rates`. Reading them would wait for the GPU, so it compares their checksum.
  const roundel_tensor* learning_rates_on_gpu = nullptr;
};

inline void warn_from_node(const char* warning) {
  if (warning == nullptr) return;
  const GilLock gil;
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", warning) == 0) return;
  // A filter has made it an exception, which can leave the graph only as the node's error.
  PyErr_Clear();
  throw Failure(ROUNDEL_MISMATCH, warning);
}

/// Compares the replicas, and reports what the reducer's finite check has found. Blocks until all
/// members have called it. Throws `Failure`.
inline void check_step(const GraphStep& given, roundel_reducer* reducer, std::int32_t process_set,
                       const std::string& name) {
  std::vector<std::string> lines;
  std::istringstream layout(given.layout);
  for (std::string line; std::getline(layout, line);) lines.push_back(std::move(line));
  if (lines.size() != given.parameters.size()) {
    throw Failure(ROUNDEL_INVALID_ARGUMENT, "a node's parameters do not match its layout");
  }
  std::vector<roundel_replica> parameters;
  parameters.reserve(lines.size() + 1);
  const auto add = [&](const char* label, const roundel_tensor& tensor, bool is_part) {
    parameters.push_back({.name = label,
                          .tensor = &tensor,
                          .device = given.place.device,
                          .device_index = given.place.index,
                          .is_part = is_part ? 1 : 0,
                          .stream = given.place.stream});
  };
  // They come first, because the error names the first that differs. A part is read at each step.
  if (const auto* rates = given.learning_rates_on_gpu) add("learning rates", *rates, true);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    add(&lines[i].at(1), given.parameters[i], lines[i].starts_with('p'));
  }

  roundel_step step = ROUNDEL_STEP_INIT;
  step.name = name.c_str();
  step.process_set = process_set;
  step.is_before_update = 1;
  step.parameters = parameters.data();
  step.parameter_count = parameters.size();
  step.learning_rates = given.learning_rates.data();
  step.learning_rate_count = given.learning_rates.size();
  roundel_guard* const guard = guard_numbered(given.guard);
  const char* drift = nullptr;
  throw_if_failed(roundel_guard_check(guard, &step, ROUNDEL_NO_TIMEOUT, &drift));

  std::int64_t number = 0;
  const char* not_finite = nullptr;
  throw_if_failed(roundel_guard_steps(guard, &number));
  throw_if_failed(
      roundel_reducer_end_step(reducer, number, given.is_loss_scaled ? 1 : 0, &not_finite));
  warn_from_node(drift);
  warn_from_node(not_finite);
}

}  // namespace roundel
