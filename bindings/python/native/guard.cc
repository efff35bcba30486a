// The guard of an optimizer's steps. Python holds it in a capsule.

#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "bindings/common/interrupt.h"
#include "bindings/python/native/functions.h"

namespace roundel::python {
namespace {

constexpr const char* kGuardCapsule = "roundel.guard";

/// A `roundel_guard`, and the parameters that it compares. Needs the GIL.
struct Guard {
  static Guard& from_python(PyObject* object) {
    void* const guard = PyCapsule_GetPointer(object, kGuardCapsule);
    if (guard == nullptr) throw PythonError();
    return *static_cast<Guard*>(guard);
  }

  /// Describes a parameter into `described`, and updates its size.
  const roundel_tensor& describe(std::size_t index, Tensors& described) {
    Framework::from_python(framework.get())
        .describe(item(parameters.get(), static_cast<Py_ssize_t>(index)),
                  /*to_be_overwritten=*/false, described);
    const roundel_tensor& tensor = described.finish().front();
    bytes.at(index) = dense_bytes(tensor.dtype, shape_of(tensor));
    return tensor;
  }

  roundel_guard* handle = nullptr;
  Ref framework;
  Ref names;
  Ref parameters;
  std::vector<std::size_t> bytes;
};

void destroy_guard(PyObject* capsule) {
  const std::unique_ptr<Guard> guard(&Guard::from_python(capsule));
  roundel_guard_destroy(guard->handle);
}

/// Describes the parameters that one check asks for.
class ParameterReader {
 public:
  ParameterReader(Guard& guard, roundel_step& step) : guard_(guard) {
    step.parameter_count = guard.bytes.size();
    step.parameter_bytes = guard.bytes.data();
    step.context = this;
    step.describe = [](void* context, std::size_t index) {
      return static_cast<ParameterReader*>(context)->try_read(index);
    };
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const roundel_replica* try_read(std::size_t index) {
    const GilLock gil;
    try {
      check(ROUNDEL_OK);  // A signal handler may have raised while the guard waited.
      read(index);
      return &replica_;
    } catch (...) {
      failure_ = std::current_exception();
      return nullptr;
    }
  }

  void read(std::size_t index) {
    described_ = {};
    PyObject* const name = item(guard_.names.get(), static_cast<Py_ssize_t>(index));
    replica_ = {.name = to_text(name, "a parameter's name"),
                .tensor = &guard_.describe(index, described_)};
    const std::optional<std::int32_t> gpu = described_.gpu();
    if (!gpu) return;
    if (!stream_)
      stream_ = Framework::from_python(guard_.framework.get()).current_stream(*gpu).handle;
    replica_.device = ROUNDEL_CUDA;
    replica_.device_index = *gpu;
    replica_.stream = *stream_;
  }

  Guard& guard_;
  Tensors described_;
  roundel_replica replica_{};
  std::optional<void*> stream_;
  std::exception_ptr failure_;
};

}  // namespace

Ref guard_create(Module& /*module*/, Arguments arguments) {
  auto made = std::make_unique<Guard>(Guard{.framework = share(arguments[0])});
  Ref capsule = own(PyCapsule_New(made.get(), kGuardCapsule, &destroy_guard));
  check(roundel_guard_create(&made.release()->handle));
  return capsule;
}

Ref guard_steps(Module& /*module*/, Arguments arguments) {
  roundel_guard* const guard = Guard::from_python(arguments[0]).handle;
  std::int64_t steps = 0;
  check(without_gil([&] { return roundel_guard_steps(guard, &steps); }));
  return own(PyLong_FromLongLong(steps));
}

Ref guard_select(Module& /*module*/, Arguments arguments) {
  Guard& guard = Guard::from_python(arguments[0]);
  guard.bytes.resize(static_cast<std::size_t>(length(arguments[2])));
  guard.names = share(arguments[1]);
  guard.parameters = share(arguments[2]);
  for (std::size_t index = 0; index < guard.bytes.size(); ++index) {
    Tensors described;
    guard.describe(index, described);
  }
  return share(Py_None);
}

Ref guard_check(Module& /*module*/, Arguments arguments) {
  enum : std::uint8_t { kGuard, kProcessSet, kRates, kIsBefore };
  Guard& guard = Guard::from_python(arguments[kGuard]);
  roundel_step step = ROUNDEL_STEP_INIT;
  step.name = "replica check";
  step.is_before_update = arguments[kIsBefore] == Py_True ? 1 : 0;
  step.process_set = to_int32(arguments[kProcessSet], "a process set's id");

  std::vector<double> rates;
  for (Py_ssize_t i = 0; i < length(arguments[kRates]); ++i) {
    rates.push_back(to_double(item(arguments[kRates], i), "a learning rate"));
  }
  step.learning_rates = rates.data();
  step.learning_rate_count = rates.size();

  ParameterReader reader(guard, step);
  const char* warning = nullptr;
  const roundel_status status = without_gil(
      [&] { return roundel_guard_check(guard.handle, &step, ROUNDEL_NO_TIMEOUT, &warning); });
  reader.rethrow_failure();
  check(status);
  return own(Py_BuildValue("z", warning));
}

}  // namespace roundel::python
