#pragma once

#include <roundel.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "bindings/common/error.h"
#include "bindings/common/interrupt.h"

// Runs a guard from a node of a compiled graph. `roundel/_guards.py` prepares the node's arguments.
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

struct GuardNode {
  std::int64_t guard = 0;
  std::string name;
  std::int32_t process_set = ROUNDEL_GLOBAL_PROCESS_SET;
  bool is_loss_scaled = false;
  std::span<const double> learning_rates;
  /// A line for each parameter and each gradient, in the order of the tensors. It has a letter and
  /// a name. "w" is a whole parameter, and "p" this step's part of one. "g" is a gradient, which
  /// has two tensors: this rank's own, and the result.
  std::string layout;
};

/// Blocks until all members have run the node. Throws `Failure`.
inline void run_guard(const GuardNode& node, std::span<const roundel_tensor> tensors) {
  std::vector<std::string> lines;
  std::istringstream layout(node.layout);
  for (std::string line; std::getline(layout, line);) lines.push_back(std::move(line));
  std::size_t taken = 0;
  const auto next_tensor = [&] {
    if (taken < tensors.size()) return &tensors[taken++];
    throw Failure(ROUNDEL_INVALID_ARGUMENT, "a guard has fewer tensors than its layout lists");
  };
  std::vector<roundel_replica> parameters;
  std::vector<roundel_reduced> gradients;
  for (const std::string& line : lines) {
    const char* const name = &line.at(1);
    if (line.starts_with('g')) {
      gradients.push_back({.name = name, .own = next_tensor(), .result = next_tensor()});
    } else {
      parameters.push_back(
          {.name = name, .tensor = next_tensor(), .is_part = line.starts_with('p') ? 1 : 0});
    }
  }

  roundel_step step = ROUNDEL_STEP_INIT;
  step.name = node.name.c_str();
  step.process_set = node.process_set;
  step.is_loss_scaled = node.is_loss_scaled ? 1 : 0;
  step.is_before_update = 1;
  step.parameters = parameters.data();
  step.parameter_count = parameters.size();
  step.learning_rates = node.learning_rates.data();
  step.learning_rate_count = node.learning_rates.size();
  step.gradients = gradients.data();
  step.gradient_count = gradients.size();
  const char* warning = nullptr;
  throw_if_failed(
      roundel_guard_check(guard_numbered(node.guard), &step, ROUNDEL_NO_TIMEOUT, &warning));
  if (warning == nullptr) return;

  const GilLock gil;
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", warning) == 0) return;
  // A filter has made it an exception, which can leave the graph only as the node's error.
  PyErr_Clear();
  throw Failure(ROUNDEL_MISMATCH, warning);
}

}  // namespace roundel
