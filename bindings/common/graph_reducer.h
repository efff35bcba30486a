#pragma once

#include <roundel.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/common/device_stream.h"
#include "bindings/common/error.h"
#include "bindings/common/graph_guard.h"

namespace roundel {

/// Gradients that a node hands over. `roundel/_graph_step.py` writes the layout.
struct GraphGradients {
  /// Has neither a name nor a group.
  roundel_parameter reduction = ROUNDEL_PARAMETER_INIT;
  /// A line for each gradient: a letter, an id that starts with its position, its group and its
  /// label. "d" is dense and "s" sparse. "a" is absent on this rank, and has no tensor.
  std::string layout;
  /// For a sparse gradient, the input has its values, and the output is not written.
  std::span<const roundel_tensor> inputs;
  std::span<const roundel_tensor> outputs;
  DeviceStream place;
};

/// Runs the rounds of a `roundel_reducer` for the nodes of TensorFlow and XLA. Thread-safe. Each
/// method throws `Failure`, and has then ended the round.
///
/// Nodes find it by the name under which ranks match them, and not by their graph. So the ranks
/// keep the same buckets even if each has traced the step a different number of times.
class GraphReducer {
 public:
  /// Tells the calls of one round from those of an earlier round, which has failed elsewhere.
  using RoundId = std::int64_t;

  struct Wanted {
    std::int32_t position;
    std::int32_t is_sparse;
  };

  /// Never destroyed, because a graph may outlive the Python objects that made it.
  static GraphReducer& named(std::int32_t process_set, const std::string& name) {
    static auto& reducers = *new std::map<std::pair<std::int32_t, std::string>, GraphReducer>();
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    return reducers.try_emplace({process_set, name}, process_set, name).first->second;
  }

  GraphReducer(std::int32_t process_set, std::string name)
      : process_set_(process_set), name_(std::move(name)) {
    throw_if_failed(roundel_reducer_create(name_.c_str(), process_set, &handle_));
  }

  /// Starts the round, unless it has begun. Keeps `memory` until the round ends.
  void ready(RoundId round, const GraphGradients& gradients, std::shared_ptr<void> memory = {}) {
    const std::scoped_lock lock(mutex_);
    in_round([&] {
      if (round_.id != round) {
        throw_if_failed(end_round());
        round_.id = round;
      }
      round_.memory.push_back(std::move(memory));
      hand_over(gradients);
    });
  }

  /// Blocks until all members have called it. Returns the gradients that other ranks have in
  /// another form, or that this rank lacks. The dense ones must then be handed over.
  std::vector<Wanted> agree(RoundId round) {
    const std::scoped_lock lock(mutex_);
    check_is_current(round);
    std::vector<Wanted> wanted;
    in_round([&] {
      for (const roundel_gradient& each : compare(round_.variables, "")) {
        const auto has_index = [&](const auto& entry) { return entry.second.index == each.index; };
        wanted.push_back({std::stoi(std::ranges::find_if(parameters_, has_index)->first),
                          each.sparse_dimensions});
      }
    });
    return wanted;
  }

  /// Blocks until the outputs are written, or queued on a GPU, and then runs the guards. Without an
  /// earlier `agree`, all members must have had the same gradients.
  void finish(RoundId round, const GraphStep& step) {
    const std::scoped_lock lock(mutex_);
    check_is_current(round);
    in_round([&] {
      if (!round_.is_agreed) {
        compare(round_.forms, ". In a graph, all ranks must have gradients for the same variables");
      }
      throw_if_failed(roundel_reducer_finish(handle_, step.place.stream, ROUNDEL_NO_TIMEOUT));
      round_ = {};
    });
    if (step.guard == 0) return;
    if (step.guard > newest_guard_ && !parameters_.empty()) {
      // Adding a parameter tells the finite check that this is a new model.
      add(parameters_.begin()->first, parameters_.begin()->second.options);
      newest_guard_ = step.guard;
    }
    check_step(step, handle_, process_set_, name_ + ".check");
  }

 private:
  /// The op, the two factors, the compression and the group.
  using Options = std::tuple<roundel_op, double, double, roundel_dtype, std::int64_t>;

  struct Parameter {
    std::size_t index = 0;
    Options options;
    std::string label;
  };

  struct Round {
    std::optional<RoundId> id;
    bool is_agreed = false;
    /// Digests of the ids, and of the ids with their letters. Sums do not depend on the order.
    std::size_t variables = 0;
    std::size_t forms = 0;
    std::vector<std::shared_ptr<void>> memory;
  };

  template <typename Body>
  void in_round(Body body) {
    try {
      body();
    } catch (const Failure& failure) {
      end_round();
      throw with_label(failure);
    } catch (...) {
      end_round();
      throw;
    }
  }

  /// No operation uses the round's memory afterwards, even if this fails.
  roundel_status end_round() {
    const roundel_status status = roundel_reducer_reset(handle_, process_set_);
    round_ = {};
    return status;
  }

  void check_is_current(RoundId round) const {
    if (round_.id == round) return;
    throw Failure(
        ROUNDEL_INVALID_ARGUMENT,
        "\"" + name_ + "\" is being reduced by another thread. Give each its own process set",
        name_);
  }

  void hand_over(const GraphGradients& gradients) {
    const roundel_parameter& how = gradients.reduction;
    const DeviceStream& place = gradients.place;
    std::istringstream layout(gradients.layout);
    std::size_t taken = 0;
    char letter = 0;
    std::int64_t group = 0;
    for (std::string id; layout >> letter >> id >> group;) {
      const Options options{how.op, how.prescale, how.postscale, how.compression, group};
      const auto known = parameters_.find(id);
      const bool is_known = known != parameters_.end() && known->second.options == options;
      Parameter& parameter = is_known ? known->second : add(id, options);
      std::getline(layout.ignore(), parameter.label);
      round_.variables += std::hash<std::string>()(id);
      round_.forms += std::hash<std::string>()(letter + id);
      if (letter == 'a') continue;
      if (taken == gradients.inputs.size()) {
        throw Failure(ROUNDEL_INVALID_ARGUMENT, "a node has fewer gradients than its layout lists");
      }
      const roundel_gradient gradient{.index = parameter.index,
                                      .sparse_dimensions = letter == 's' ? 1 : 0,
                                      .output = &gradients.outputs[taken],
                                      .label = parameter.label.c_str()};
      throw_if_failed(roundel_reducer_ready(handle_, gradient, &gradients.inputs[taken++],
                                            place.device, place.index, place.stream));
    }
  }

  Parameter& add(const std::string& id, const Options& options) {
    const std::string name = name_ + '.' + id;
    roundel_parameter given = ROUNDEL_PARAMETER_INIT;
    given.name = name.c_str();
    std::tie(given.op, given.prescale, given.postscale, given.compression, given.group) = options;
    std::size_t index = 0;
    throw_if_failed(roundel_reducer_add(handle_, &given, &index));
    Parameter& parameter = parameters_[id];
    parameter.index = index;
    parameter.options = options;
    return parameter;
  }

  /// Runs the round's agreement, and fails unless all members give the same digest.
  std::span<const roundel_gradient> compare(std::size_t digest, const std::string& advice) {
    const auto flag = static_cast<std::int64_t>(digest);
    roundel_agreement agreed = ROUNDEL_AGREEMENT_INIT;
    const roundel_status status =
        roundel_reducer_agree(handle_, &flag, 1, ROUNDEL_NO_TIMEOUT, &agreed);
    if (status == ROUNDEL_MISMATCH) throw extended(Failure(*roundel_last_error()), advice);
    throw_if_failed(status);
    if (*agreed.lowest != *agreed.highest) {
      throw_if_failed(roundel_reducer_cancel(handle_, ROUNDEL_NO_TIMEOUT));
      throw Failure(ROUNDEL_MISMATCH,
                    "\"" + name_ + "\": the ranks reduce different gradients" + advice, name_);
    }
    round_.is_agreed = true;
    return {agreed.wanted, agreed.wanted_count};
  }

  /// Operations are named by position, so this tells which variable an error is about.
  [[nodiscard]] Failure with_label(const Failure& failure) const {
    if (!failure.name.starts_with(name_ + '.')) return failure;
    const auto found = parameters_.find(failure.name.substr(name_.size() + 1));
    if (found == parameters_.end()) return failure;
    return extended(failure, ". On this rank, that is \"" + found->second.label + '"');
  }

  static Failure extended(const Failure& failure, const std::string& more) {
    Failure longer(failure.status, failure.what() + more, failure.name);
    longer.ranks = failure.ranks;
    return longer;
  }

  std::int32_t process_set_;
  std::string name_;
  roundel_reducer* handle_ = nullptr;
  /// Recursive, since a signal handler may run in any wait.
  std::recursive_mutex mutex_;
  /// By id.
  std::map<std::string, Parameter> parameters_;
  std::int64_t newest_guard_ = 0;
  Round round_;
};

}  // namespace roundel
