// The gradient reducer. Python holds it in a capsule.

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/python/native/functions.h"

namespace roundel::python {
namespace {

constexpr const char* kReducerCapsule = "roundel.reducer";

struct Described {
  roundel_gradient gradient{};
  Tensors tensor;
};

/// A `roundel_reducer`, and what it uses until the end of the round. Needs the GIL.
struct Reducer {
  static Reducer& from_python(PyObject* object) {
    void* const reducer = PyCapsule_GetPointer(object, kReducerCapsule);
    if (reducer == nullptr) throw PythonError();
    return *static_cast<Reducer*>(reducer);
  }

  /// Checks a call of a round. A failure has ended the round.
  void check_round(roundel_status status) {
    if (status != ROUNDEL_OK) end_round();
    check(status);
  }

  /// Also keeps the tensor alive until the end of the round.
  void describe_dense(const Framework& owner, PyObject* tensor, Tensors& described) {
    tensors.push_back(share(tensor));
    owner.describe(tensor, /*to_be_overwritten=*/true, described);
    if (described.gpu()) gpu = described.gpu();
  }

  void hand_over(const Framework& owner, std::span<Described> gradients) {
    void* const stream = gpu ? owner.current_stream(*gpu).handle : nullptr;
    check_round(without_gil([&] {
      roundel_status status = ROUNDEL_OK;
      for (auto& [gradient, tensor] : gradients) {
        const std::optional<std::int32_t> device = tensor.gpu();
        status =
            roundel_reducer_ready(handle, gradient, tensor.finish().data(),
                                  device ? ROUNDEL_CUDA : ROUNDEL_CPU, device.value_or(0), stream);
        if (status != ROUNDEL_OK) break;
      }
      return status;
    }));
  }

  void end_round() {
    // Releasing a tensor may run Python code that uses the reducer, so empty the lists first.
    const auto ended = std::pair(std::exchange(tensors, {}), std::exchange(memory, {}));
    gpu.reset();
  }

  roundel_reducer* handle = nullptr;
  Ref framework;
  std::vector<Ref> tensors;
  /// See `PendingOp::memory`.
  std::vector<Ref> memory;
  std::optional<std::int32_t> gpu;
};

void destroy_reducer(PyObject* capsule) {
  const std::unique_ptr<Reducer> reducer(&Reducer::from_python(capsule));
  without_gil([&]() -> roundel_status {
    roundel_reducer_destroy(reducer->handle);
    return ROUNDEL_OK;
  });
}

std::size_t to_index(PyObject* object) {
  return static_cast<std::size_t>(to_int64(object, "an index"));
}

}  // namespace

Ref reducer_create(Module& /*module*/, Arguments arguments) {
  auto made = std::make_unique<Reducer>(Reducer{.framework = share(arguments[0])});
  Ref capsule = own(PyCapsule_New(made.get(), kReducerCapsule, &destroy_reducer));
  check(roundel_reducer_create(to_text(arguments[1], "name"), ROUNDEL_GLOBAL_PROCESS_SET,
                               &made.release()->handle));
  return capsule;
}

Ref reducer_reset(Module& /*module*/, Arguments arguments) {
  Reducer& reducer = Reducer::from_python(arguments[0]);
  const std::int32_t set = to_int32(arguments[1], "a process set's id");
  const roundel_status status =
      without_gil([&] { return roundel_reducer_reset(reducer.handle, set); });
  reducer.end_round();
  check(status);
  return share(Py_None);
}

Ref reducer_add(Module& /*module*/, Arguments arguments) {
  const Reducer& reducer = Reducer::from_python(arguments[0]);
  roundel_parameter parameter = ROUNDEL_PARAMETER_INIT;
  parameter.name = to_text(arguments[1], "a parameter's name");
  parameter.op = to_int32(item(arguments[2], 0), "op");
  parameter.prescale = to_double(item(arguments[2], 1), "prescale_factor");
  parameter.postscale = to_double(item(arguments[2], 2), "postscale_factor");
  parameter.group = to_int64(arguments[3], "a group");
  parameter.compression = to_int32(arguments[4], "a dtype");
  std::size_t index = 0;
  check(without_gil([&] { return roundel_reducer_add(reducer.handle, &parameter, &index); }));
  return own(PyLong_FromSize_t(index));
}

Ref reducer_remove(Module& /*module*/, Arguments arguments) {
  const Reducer& reducer = Reducer::from_python(arguments[0]);
  const std::size_t index = to_index(arguments[1]);
  check(without_gil([&] { return roundel_reducer_remove(reducer.handle, index); }));
  return share(Py_None);
}

Ref reducer_locate(Module& /*module*/, Arguments arguments) {
  const Reducer& reducer = Reducer::from_python(arguments[0]);
  const std::size_t index = to_index(arguments[1]);
  std::uint64_t bucket = 0;
  std::size_t position = 0;
  check(without_gil(
      [&] { return roundel_reducer_locate(reducer.handle, index, &bucket, &position); }));
  return integer_tuple<std::int64_t>(
      std::array{static_cast<std::int64_t>(bucket), static_cast<std::int64_t>(position)});
}

Ref reducer_ready(Module& /*module*/, Arguments arguments) {
  enum : std::uint8_t { kReducer, kIndices, kTensors, kForm };
  Reducer& reducer = Reducer::from_python(arguments[kReducer]);
  const Framework& framework = Framework::from_python(reducer.framework.get());
  const roundel_gradient form{.sparse_dimensions = to_int32(item(arguments[kForm], 0), "a form"),
                              .is_increment = to_int32(item(arguments[kForm], 1), "a form")};

  // Describe many tensors first, so that the GIL is released only once for them.
  constexpr Py_ssize_t kBatchSize = 32;
  std::array<Described, kBatchSize> batch;
  const Py_ssize_t count = length(arguments[kIndices]);
  for (Py_ssize_t first = 0; first < count; first += kBatchSize) {
    const auto gradients =
        std::span(batch).first(static_cast<std::size_t>(std::min(kBatchSize, count - first)));
    for (Py_ssize_t i = first; Described & each : gradients) {
      each = {.gradient = form};
      each.gradient.index = to_index(item(arguments[kIndices], i));
      if (form.sparse_dimensions == 0) {
        reducer.describe_dense(framework, item(arguments[kTensors], i), each.tensor);
      } else if (i < length(arguments[kTensors])) {
        framework.describe(item(arguments[kTensors], i), /*to_be_overwritten=*/false, each.tensor);
      }
      ++i;
    }
    reducer.hand_over(framework, gradients);
  }
  return share(Py_None);
}

Ref reducer_keep_memory(Module& /*module*/, Arguments arguments) {
  Reducer& reducer = Reducer::from_python(arguments[0]);
  const Framework& framework = Framework::from_python(reducer.framework.get());
  while (reducer.memory.size() < reducer.tensors.size()) {
    reducer.memory.push_back(framework.memory_of(reducer.tensors[reducer.memory.size()].get()));
  }
  return share(Py_None);
}

Ref reducer_agree(Module& /*module*/, Arguments arguments) {
  Reducer& reducer = Reducer::from_python(arguments[0]);
  std::vector<std::int64_t> flags;
  for (Py_ssize_t i = 0; i < length(arguments[1]); ++i) {
    flags.push_back(to_int64(item(arguments[1], i), "a flag"));
  }
  roundel_agreement agreed = ROUNDEL_AGREEMENT_INIT;
  reducer.check_round(without_gil([&] {
    return roundel_reducer_agree(reducer.handle, flags.data(), flags.size(), ROUNDEL_NO_TIMEOUT,
                                 &agreed);
  }));
  const Ref lowest = integer_tuple(std::span(agreed.lowest, flags.size()));
  const Ref highest = integer_tuple(std::span(agreed.highest, flags.size()));
  const Ref wanted = make_tuple(agreed.wanted_count, [&](std::size_t i) {
    const roundel_gradient& each = agreed.wanted[i];
    return own(Py_BuildValue("n(ii)", static_cast<Py_ssize_t>(each.index), each.sparse_dimensions,
                             each.is_increment));
  });
  return own(PyTuple_Pack(3, lowest.get(), highest.get(), wanted.get()));
}

Ref reducer_finish(Module& /*module*/, Arguments arguments) {
  Reducer& reducer = Reducer::from_python(arguments[0]);
  const Framework& framework = Framework::from_python(reducer.framework.get());
  void* const stream = reducer.gpu ? framework.current_stream(*reducer.gpu).handle : nullptr;
  reducer.check_round(without_gil(
      [&] { return roundel_reducer_finish(reducer.handle, stream, ROUNDEL_NO_TIMEOUT); }));
  const Ref reduced = make_tuple(reducer.tensors.size(),
                                 [&](std::size_t i) { return std::move(reducer.tensors[i]); });
  reducer.end_round();
  framework.mark_overwritten(reduced.get());
  return share(Py_None);
}

Ref reducer_cancel(Module& /*module*/, Arguments arguments) {
  Reducer& reducer = Reducer::from_python(arguments[0]);
  reducer.check_round(
      without_gil([&] { return roundel_reducer_cancel(reducer.handle, ROUNDEL_NO_TIMEOUT); }));
  reducer.end_round();
  return share(Py_None);
}

Ref reducer_end_step(Module& /*module*/, Arguments arguments) {
  const Reducer& reducer = Reducer::from_python(arguments[0]);
  const std::int64_t step = to_int64(arguments[1], "a step");
  const int is_loss_scaled = arguments[2] == Py_True ? 1 : 0;
  const char* warning = nullptr;
  check(without_gil(
      [&] { return roundel_reducer_end_step(reducer.handle, step, is_loss_scaled, &warning); }));
  return own(Py_BuildValue("z", warning));
}

Ref assign_buckets(Module& /*module*/, Arguments arguments) {
  std::vector<std::size_t> bytes;
  for (Py_ssize_t i = 0; i < length(arguments[0]); ++i) {
    bytes.push_back(static_cast<std::size_t>(to_int64(item(arguments[0], i), "a size")));
  }
  std::vector<std::size_t> buckets(bytes.size());
  check(roundel_assign_buckets(bytes.size(), bytes.data(), ROUNDEL_CPU, buckets.data()));
  return make_tuple(buckets.size(),
                    [&](std::size_t i) { return own(PyLong_FromSize_t(buckets[i])); });
}

}  // namespace roundel::python
