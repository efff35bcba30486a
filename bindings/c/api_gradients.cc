// The C functions for the gradient reducer.

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/limits.h"
#include "bindings/c/arguments.h"
#include "bindings/c/process.h"
#include "bindings/c/status.h"
#include "bindings/c/versioned.h"
#include "runtime/gradients/reducer.h"
#include "runtime/gradients/warning.h"

using namespace roundel;

struct roundel_reducer {  // NOLINT(readability-identifier-naming): as roundel.h names it.
  explicit roundel_reducer(std::string name) : reducer(std::move(name)) {}

  /// Runs a step of a round, and abandons the round if that throws.
  template <typename Step>
  void in_round(Step step) {
    const std::shared_ptr<Engine> engine = Process::instance().engine();
    const std::scoped_lock lock(mutex);
    try {
      step(*engine);
    } catch (...) {
      reducer.abandon_round(*engine);
      throw;
    }
  }

  /// Returns the result of an agreement, which points into this object.
  roundel_agreement publish(std::span<const gradients::Range> ranges) {
    lowest.resize(ranges.size());
    highest.resize(ranges.size());
    std::ranges::transform(ranges, lowest.begin(), &gradients::Range::lowest);
    std::ranges::transform(ranges, highest.begin(), &gradients::Range::highest);
    wanted.clear();
    for (const auto& [index, form] : reducer.wanted()) {
      wanted.push_back({index, form.sparse_dimensions, form.is_increment ? 1 : 0});
    }
    return {.lowest = lowest.data(),
            .highest = highest.data(),
            .wanted = wanted.data(),
            .wanted_count = wanted.size()};
  }

  /// Backward may run on several threads. Recursive, since a signal handler may run in any wait.
  std::recursive_mutex mutex;
  gradients::Reducer reducer;
  /// Scratch space, kept to reuse its allocation.
  gradients::Gradient gradient;
  std::vector<std::int64_t> lowest;
  std::vector<std::int64_t> highest;
  std::vector<roundel_gradient> wanted;
  std::string warning;
};

namespace {

std::optional<DType> to_compression(roundel_dtype dtype) {
  switch (dtype) {
    case ROUNDEL_NO_COMPRESSION: return std::nullopt;
    case ROUNDEL_FLOAT16: return DType::float16;
    case ROUNDEL_BFLOAT16: return DType::bfloat16;
    default:
      throw invalid_argument("compression is dtype ", dtype, ", and not float16 or bfloat16");
  }
}

/// Reads a dense gradient's output, or makes its input the output.
void read_output(const roundel_tensor* given, const roundel_tensor& input,
                 gradients::Gradient& ready) {
  if (given == nullptr) {
    check_writable(input, ready.type);
    ready.output = ready.input;
    return;
  }
  const roundel_tensor output = read_versioned(given, "the output");
  if (to_type(output) != ready.type) {
    throw invalid_argument("a gradient's output must have its dtype and shape");
  }
  check_writable(output, ready.type);
  ready.output = to_view(output, ready.type);
}

}  // namespace

roundel_status roundel_reducer_create(const char* name, int32_t process_set,
                                      roundel_reducer** reducer) {
  return guarded([&] {
    roundel_reducer*& result = required(reducer, "reducer");
    const std::string_view text = to_name(name, "the name");
    if (text.empty() || text.size() > limits::kNameBytes / 2) {
      throw invalid_argument("a reducer needs a name of 1 to ", limits::kNameBytes / 2, " bytes");
    }
    auto made = std::make_unique<roundel_reducer>(std::string(text));
    made->in_round(
        [&](Engine& engine) { made->reducer.reset(engine, engine.find_set(process_set)); });
    result = made.release();
  });
}

roundel_status roundel_reducer_reset(roundel_reducer* reducer, int32_t process_set) {
  return guarded([&] {
    required(reducer, "reducer").in_round([&](Engine& engine) {
      reducer->reducer.reset(engine, engine.find_set(process_set));
    });
  });
}

void roundel_reducer_destroy(roundel_reducer* reducer) {
  if (reducer == nullptr) return;
  // Without an engine, as after a shutdown, no operation is left to cancel.
  if (roundel_is_initialized() != 0) {
    guarded([&] { reducer->reducer.abandon_round(*Process::instance().engine()); });
  }
  delete reducer;
}

roundel_status roundel_reducer_add(roundel_reducer* reducer, const roundel_parameter* parameter,
                                   size_t* index) {
  return guarded([&] {
    size_t& result = required(index, "index");
    const roundel_parameter given = read_versioned(parameter, "the parameter");
    const std::string_view name = to_name(given.name, "the parameter's name");
    if (name.empty()) throw invalid_argument("a parameter needs a name");
    const std::scoped_lock lock(required(reducer, "reducer").mutex);
    result = reducer->reducer.add(
        name, {.reduction = to_reduction(given.op, given.prescale, given.postscale),
               .group = given.group,
               .compression = to_compression(given.compression)});
  });
}

roundel_status roundel_reducer_remove(roundel_reducer* reducer, size_t index) {
  return guarded([&] {
    const std::scoped_lock lock(required(reducer, "reducer").mutex);
    reducer->reducer.remove(index);
  });
}

roundel_status roundel_reducer_locate(roundel_reducer* reducer, size_t index, uint64_t* bucket,
                                      size_t* position) {
  return guarded([&] {
    const std::scoped_lock lock(required(reducer, "reducer").mutex);
    const gradients::Parameter& parameter = reducer->reducer.parameter(index);
    required(bucket, "bucket") = parameter.bucket != nullptr ? parameter.bucket->id : 0;
    required(position, "position") = parameter.bucket != nullptr ? parameter.position : 0;
  });
}

roundel_status roundel_reducer_ready(roundel_reducer* reducer, roundel_gradient gradient,
                                     const roundel_tensor* tensor, roundel_device device,
                                     int32_t device_index, void* stream) {
  return guarded([&] {
    required(reducer, "reducer").in_round([&](Engine& engine) {
      if (gradient.sparse_dimensions < 0) {
        throw invalid_argument("sparse_dimensions is ", gradient.sparse_dimensions);
      }
      gradients::Gradient& ready = reducer->gradient;
      ready.parameter = gradient.index;
      ready.form = {gradient.sparse_dimensions, gradient.is_increment != 0};
      ready.label = to_name(gradient.label, "the label");
      ready.input = {};
      if (gradient.sparse_dimensions == 0 || tensor != nullptr) {
        const roundel_tensor given = read_versioned(tensor, "the tensor");
        read_type(given, ready.type);
        ready.input = to_view(given, ready.type);
        if (gradient.sparse_dimensions == 0) read_output(gradient.output, given, ready);
        const bool is_cuda = to_device(device, device_index) == Device::cuda;
        ready.gpu = is_cuda ? std::optional(device_index) : std::nullopt;
        ready.stream = stream;
      }
      reducer->reducer.ready(engine, ready);
    });
  });
}

roundel_status roundel_reducer_agree(roundel_reducer* reducer, const int64_t* flags,
                                     size_t flag_count, double timeout,
                                     roundel_agreement* agreement) {
  return guarded([&] {
    required(reducer, "reducer").in_round([&](Engine& engine) {
      checked_size(agreement, "the agreement");
      const std::vector<gradients::Range> ranges =
          reducer->reducer.agree(engine, to_span(flags, flag_count, "flags"), to_timeout(timeout));
      write_versioned(agreement, reducer->publish(ranges), "the agreement");
    });
  });
}

roundel_status roundel_reducer_finish(roundel_reducer* reducer, void* stream, double timeout) {
  return guarded([&] {
    required(reducer, "reducer").in_round([&](Engine& engine) {
      reducer->reducer.finish(engine, stream, to_timeout(timeout));
    });
  });
}

roundel_status roundel_reducer_cancel(roundel_reducer* reducer, double timeout) {
  return guarded([&] {
    required(reducer, "reducer").in_round([&](Engine& engine) {
      reducer->reducer.cancel_together(engine, to_timeout(timeout));
    });
  });
}

roundel_status roundel_reducer_end_step(roundel_reducer* reducer, int64_t step, int is_loss_scaled,
                                        const char** warning) {
  return guarded([&] {
    const char*& result = required(warning, "warning");
    const GuardMode mode = Process::instance().engine()->job().settings.finite_check;
    const std::scoped_lock lock(required(reducer, "reducer").mutex);
    reducer->warning = gradients::warning_for(
        reducer->reducer.finite_check().end_step(step, is_loss_scaled != 0, mode), mode);
    result = reducer->warning.empty() ? nullptr : reducer->warning.c_str();
  });
}

roundel_status roundel_assign_buckets(size_t count, const size_t* bytes, roundel_device device,
                                      size_t* buckets) {
  return guarded([&] {
    const std::vector<std::size_t> lengths =
        gradients::split_into_buckets(to_span(bytes, count, "bytes"), to_device(device, 0));
    for (std::size_t bucket = 0; bucket < lengths.size(); ++bucket) {
      buckets = std::fill_n(&required(buckets, "buckets"), lengths[bucket], bucket);
    }
  });
}
