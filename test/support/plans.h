#pragma once

// Owners of a plan and of a reducer, on the CPU or on `test_device`.

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "test/support/job.h"

namespace roundel {

inline void* test_stream() {
  return test_device != nullptr ? test_device->stream : nullptr;
}

/// Aborts the job once every rank has got here, and returns when this rank knows of the abort.
inline void abort_on_all() {
  std::int64_t one = 1;
  roundel_value value{ROUNDEL_VALUE_INTEGER, {sizeof(roundel_tensor), &one, ROUNDEL_INT64}};
  roundel_value* arrived = nullptr;
  ASSERT_OK(roundel_store_add("ready to abort", &value, &arrived));
  if (*static_cast<std::int64_t*>(arrived->tensor.data) % roundel_size() == 0) {
    EXPECT_EQ(roundel_abort("on purpose"), ROUNDEL_OK);
  }
  roundel_value_free(arrived);
  while (roundel_check() == ROUNDEL_OK) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

using TestPlan = std::unique_ptr<roundel_plan, decltype(&roundel_plan_destroy)>;

/// Null if the creation fails.
inline TestPlan make_plan(const roundel_request& request) {
  roundel_plan* plan = nullptr;
  roundel_plan_create(&request, ROUNDEL_NO_TIMEOUT, &plan);
  return {plan, &roundel_plan_destroy};
}

inline TestPlan plan_sum(Tensor<float>& tensor, const char* name = nullptr) {
  const roundel_tensor view = tensor.view();
  return make_plan(request_for(ROUNDEL_ALLREDUCE, view, name));
}

inline roundel_status launch(const TestPlan& plan, Tensor<float>& tensor,
                             void* stream = test_stream()) {
  const roundel_tensor view = tensor.view();
  return roundel_plan_launch(plan.get(), &view, nullptr, stream);
}

/// A reducer for the gradients of parameters "p0", "p1", ..., each in a group of its own or
/// all in one.
class TestReducer {
 public:
  TestReducer(std::size_t parameters, bool share_buckets, roundel_op op = ROUNDEL_SUM) {
    roundel_reducer* made = nullptr;
    EXPECT_EQ(roundel_reducer_create("step", ROUNDEL_GLOBAL_PROCESS_SET, &made), ROUNDEL_OK);
    reducer.reset(made);
    for (std::size_t i = 0; i < parameters; ++i) {
      const std::string name = "p" + std::to_string(i);
      roundel_parameter parameter = ROUNDEL_PARAMETER_INIT;
      parameter.name = name.c_str();
      parameter.op = op;
      parameter.group = share_buckets ? 0 : static_cast<std::int64_t>(i);
      std::size_t index = 0;
      EXPECT_EQ(roundel_reducer_add(made, &parameter, &index), ROUNDEL_OK);
      EXPECT_EQ(index, i);
      gradients.push_back(Tensor<float>::of({100}, [](int) { return 0; }));
    }
  }

  roundel_status ready(std::size_t index) {
    roundel_tensor view = gradients.at(index).view();
    if (!addresses.empty()) view.data = addresses[index];
    return roundel_reducer_ready(reducer.get(), {.index = index}, &view,
                                 test_device != nullptr ? ROUNDEL_CUDA : ROUNDEL_CPU,
                                 test_device != nullptr ? test_device->index : 0, test_stream());
  }

  /// Runs a round in which this rank has the gradients `own`. The others must hold zeros.
  roundel_status round(const std::vector<std::size_t>& own) {
    for (const std::size_t index : own) {
      if (const roundel_status status = ready(index)) return status;
    }
    roundel_agreement agreed = ROUNDEL_AGREEMENT_INIT;
    if (const roundel_status status =
            roundel_reducer_agree(reducer.get(), nullptr, 0, ROUNDEL_NO_TIMEOUT, &agreed)) {
      return status;
    }
    wanted.clear();
    for (const roundel_gradient& each : std::span(agreed.wanted, agreed.wanted_count)) {
      wanted.push_back(each.index);
      if (const roundel_status status = ready(each.index)) return status;
    }
    return roundel_reducer_finish(reducer.get(), test_stream(), ROUNDEL_NO_TIMEOUT);
  }

  /// Later rounds reduce parts of `flat`, in the order of the one bucket.
  void move_into(Tensor<float>& flat) {
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      std::uint64_t bucket = 0;
      std::size_t position = 0;
      ASSERT_OK(roundel_reducer_locate(reducer.get(), index, &bucket, &position));
      addresses.push_back(&flat.values.at(position * gradients[index].values.size()));
    }
  }

  /// Fills gradient i with `value` × (i + 1) if it is in `own`, and with zeros otherwise.
  void fill(const std::vector<std::size_t>& own, int value) {
    synchronize();
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const int factor = std::ranges::count(own, i) != 0 ? static_cast<int>(i) + 1 : 0;
      std::ranges::fill(gradients[i].values, static_cast<float>(value * factor));
    }
  }

  /// Returns each gradient's last element, divided by i + 1.
  std::vector<int> results() {
    synchronize();
    std::vector<int> values;
    for (const Tensor<float>& gradient : gradients) {
      values.push_back(static_cast<int>(gradient.values.back()) /
                       static_cast<int>(values.size() + 1));
    }
    return values;
  }

  std::vector<Tensor<float>> gradients;
  /// From `move_into`.
  std::vector<float*> addresses;
  std::unique_ptr<roundel_reducer, decltype(&roundel_reducer_destroy)> reducer{
      nullptr, &roundel_reducer_destroy};
  /// The gradients that only other ranks had in the latest round.
  std::vector<std::size_t> wanted;
};

}  // namespace roundel
