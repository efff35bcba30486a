// The FFI handlers that XLA calls for the collectives and the gradient reducer in a compiled
// program.

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/common/graph_reducer.h"
#include "bindings/common/interrupt.h"
#include "bindings/common/request.h"
#include "third_party/xla_api.h"

namespace roundel::xla {
namespace {

[[noreturn]] void reject(const std::string& problem) {
  throw Failure(ROUNDEL_INVALID_ARGUMENT, "a compiled collective has " + problem);
}

roundel_dtype to_dtype(DataType type) {
  switch (type) {
    case DataType::boolean: return ROUNDEL_BOOL;
    case DataType::int8: return ROUNDEL_INT8;
    case DataType::int16: return ROUNDEL_INT16;
    case DataType::int32: return ROUNDEL_INT32;
    case DataType::int64: return ROUNDEL_INT64;
    case DataType::uint8: return ROUNDEL_UINT8;
    case DataType::uint16: return ROUNDEL_UINT16;
    case DataType::uint32: return ROUNDEL_UINT32;
    case DataType::uint64: return ROUNDEL_UINT64;
    case DataType::float16: return ROUNDEL_FLOAT16;
    case DataType::bfloat16: return ROUNDEL_BFLOAT16;
    case DataType::float32: return ROUNDEL_FLOAT32;
    case DataType::float64: return ROUNDEL_FLOAT64;
    case DataType::complex64: return ROUNDEL_COMPLEX64;
    case DataType::complex128: return ROUNDEL_COMPLEX128;
    case DataType::float8_e4m3fn: return ROUNDEL_FLOAT8_E4M3FN;
    case DataType::float8_e4m3fnuz: return ROUNDEL_FLOAT8_E4M3FNUZ;
    case DataType::float8_e5m2: return ROUNDEL_FLOAT8_E5M2;
    case DataType::float8_e5m2fnuz: return ROUNDEL_FLOAT8_E5M2FNUZ;
    case DataType::float8_e8m0fnu: return ROUNDEL_FLOAT8_E8M0FNU;
    default: reject("an array of XLA's type " + std::to_string(static_cast<int>(type)));
  }
}

/// Skips the token, which only orders the call within the program.
std::span<const roundel_tensor> read_buffers(const Buffers& list, TensorList& tensors) {
  for (const Buffer* buffer : std::span(list.buffers, static_cast<std::size_t>(list.count))) {
    if (buffer->type == DataType::token) continue;
    tensors.add(buffer->data, to_dtype(buffer->type), static_cast<std::int32_t>(buffer->rank),
                [&](int axis) { return buffer->shape[axis]; });
  }
  return tensors.finish();
}

const void* attribute(const Frame& frame, std::string_view name, AttributeKind kind) {
  const Attributes& all = frame.attributes;
  for (std::int64_t i = 0; i < all.count; ++i) {
    if (std::string_view(all.names[i]->data, all.names[i]->size) == name && all.kinds[i] == kind) {
      return all.values[i];
    }
  }
  reject("no attribute " + std::string(name));
}

std::string text(const Frame& frame, std::string_view name) {
  const auto& value = *static_cast<const Text*>(attribute(frame, name, AttributeKind::string));
  return {value.data, value.size};
}

template <typename Number, DataType kType>
Number scalar(const Frame& frame, std::string_view name) {
  const auto& found = *static_cast<const Scalar*>(attribute(frame, name, AttributeKind::scalar));
  if (found.type != kType) reject("the wrong type of attribute " + std::string(name));
  return *static_cast<const Number*>(found.value);
}

constexpr auto kInteger = scalar<std::int32_t, DataType::int32>;
constexpr auto kReal = scalar<double, DataType::float64>;

/// The `roundel_request` for one run of a collective in a compiled program. It points into the call
/// frame, so only the thread on which XLA called the handler may use it. Throws `Failure`.
class Call {
 public:
  explicit Call(const Frame& frame)
      : name_(text(frame, "name")), timeout_(kReal(frame, "timeout")) {
    const std::span<const roundel_tensor> inputs = read_buffers(frame.arguments, inputs_);
    request_.count = inputs.size();
    request_.inputs = inputs.data();
    request_.outputs = read_buffers(frame.results, outputs_).data();
    request_.collective = kInteger(frame, "collective");
    request_.process_set = kInteger(frame, "process_set");
    request_.name = name_.c_str();
    request_.op = kInteger(frame, "op");
    request_.prescale = kReal(frame, "prescale");
    request_.postscale = kReal(frame, "postscale");
    request_.root = kInteger(frame, "peer");
    set_allocator<&Call::output_buffer>(request_, *this);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Blocks until the results are written.
  void run() {
    const roundel_status status = roundel_run(&request_, timeout_);
    // Check even after a success: the runtime accepts a null buffer for an empty output.
    if (mismatch_ && status != ROUNDEL_INTERRUPTED) {
      throw Failure(ROUNDEL_MISMATCH, describe(*mismatch_), name_);
    }
    throw_if_failed(status);
  }

 private:
  struct RowMismatch {
    std::int64_t compiled;
    std::int64_t received;
  };

  /// XLA fixes output shapes at compile time, so the rows that the other ranks send may not fit.
  void* output_buffer(std::size_t index, const roundel_tensor& output) {
    const roundel_tensor& compiled = request_.outputs[index];
    if (compiled.shape[0] == output.shape[0]) return compiled.data;
    mismatch_ = {.compiled = compiled.shape[0], .received = output.shape[0]};
    return nullptr;
  }

  [[nodiscard]] std::string describe(RowMismatch mismatch) const {
    std::string message = request_.collective == ROUNDEL_ALLGATHER ? "allgather" : "alltoall";
    if (!name_.empty()) message += " \"" + name_ + '"';
    return message + ": rank " + std::to_string(roundel_rank()) + " has compiled it for " +
           std::to_string(mismatch.compiled) + " rows, but " + std::to_string(mismatch.received) +
           " came. Under jit, all ranks must give the same number of rows";
  }

  std::string name_;
  double timeout_;
  TensorList inputs_;
  TensorList outputs_;
  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  std::optional<RowMismatch> mismatch_;
};

/// The arguments are the learning rates, the gradients and the parameters.
void reduce_gradients(const Frame& frame) {
  TensorList arguments;
  TensorList results;
  const std::span<const roundel_tensor> inputs = read_buffers(frame.arguments, arguments);
  const std::span<const roundel_tensor> outputs = read_buffers(frame.results, results);
  if (inputs.size() <= outputs.size() || inputs.front().dtype != ROUNDEL_FLOAT32) {
    reject("no learning rates");
  }
  GraphGradients gradients{.layout = text(frame, "gradients"),
                           .inputs = inputs.subspan(1, outputs.size()),
                           .outputs = outputs};
  gradients.reduction.op = kInteger(frame, "op");
  gradients.reduction.prescale = kReal(frame, "prescale");
  gradients.reduction.postscale = kReal(frame, "postscale");
  gradients.reduction.compression = kInteger(frame, "compression");
  const auto* const first_rate = static_cast<const float*>(inputs.front().data);
  const std::vector<double> rates(first_rate, first_rate + inputs.front().shape[0]);
  const GraphStep step{.guard = kInteger(frame, "guard"),
                       .is_loss_scaled = kInteger(frame, "is_loss_scaled") != 0,
                       .learning_rates = rates,
                       .layout = text(frame, "parameters"),
                       .parameters = inputs.subspan(1 + outputs.size())};

  static std::atomic<GraphReducer::RoundId> rounds = 0;
  const GraphReducer::RoundId round = ++rounds;
  GraphReducer& reducer = GraphReducer::named(kInteger(frame, "process_set"), "gradients");
  reducer.ready(round, gradients);
  reducer.finish(round, step);
}

/// XLA passes only an error's message on to Python, which fetches the other fields from here.
std::optional<Failure> latest_failure;
std::mutex latest_failure_mutex;

std::optional<Failure> copy_latest_failure() {
  const std::scoped_lock lock(latest_failure_mutex);
  return latest_failure;
}

/// XLA runs small programs on the calling thread, where a signal handler can end the wait. This has
/// the interpreter raise the handler's exception once it is back in Python code.
void defer_interrupt() {
  const auto raise = [](void* exception) {
    restore_exception(static_cast<PyObject*>(exception));
    return -1;
  };
  const GilLock gil;
  PyObject* const exception = take_exception();
  if (exception != nullptr && Py_AddPendingCall(raise, exception) != 0) Py_DecRef(exception);
}

Error* report(const Api& api, const Failure& failure) {
  if (failure.status == ROUNDEL_INTERRUPTED) defer_interrupt();
  {
    const std::scoped_lock lock(latest_failure_mutex);
    latest_failure = failure;
  }
  ErrorArguments arguments{.struct_size = sizeof(ErrorArguments),
                           .extensions = nullptr,
                           .message = failure.what(),
                           .code = to_absl_code<Code>(failure.status)};
  return api.create_error(&arguments);
}

void check_version(const Frame& frame) {
  const Version& version = frame.api->version;
  if (version.major == kMajorVersion && frame.struct_size >= sizeof(Frame)) return;
  throw Failure(ROUNDEL_SYSTEM_ERROR, "Roundel cannot use version " +
                                          std::to_string(version.major) + "." +
                                          std::to_string(version.minor) + " of XLA's FFI");
}

void describe_handler(Metadata& metadata) {
  metadata.version = {.struct_size = sizeof(Version),
                      .extensions = nullptr,
                      .major = kMajorVersion,
                      .minor = kMinorVersion};
  metadata.traits = 0;
}

Error* handle(const Frame& frame, void (*run)(const Frame&)) try {
  if (frame.extensions != nullptr && frame.extensions->kind == ExtensionKind::metadata) {
    describe_handler(*reinterpret_cast<MetadataExtension*>(frame.extensions)->metadata);
  } else {
    check_version(frame);
    run(frame);
  }
  return nullptr;
} catch (const Failure& failure) {
  return report(*frame.api, failure);
} catch (const std::exception& error) {
  return report(*frame.api, Failure(ROUNDEL_SYSTEM_ERROR, error.what()));
}

}  // namespace
}  // namespace roundel::xla

extern "C" ROUNDEL_API roundel::xla::Error* roundel_jax_handler(const roundel::xla::Frame* frame) {
  using namespace roundel::xla;
  return handle(*frame, [](const Frame& call) { Call(call).run(); });
}

extern "C" ROUNDEL_API roundel::xla::Error* roundel_jax_reducer_handler(
    const roundel::xla::Frame* frame) {
  return roundel::xla::handle(*frame, roundel::xla::reduce_gradients);
}

/// Passes the handler's latest failure to `take`, if there has been one.
extern "C" ROUNDEL_API void roundel_jax_latest_failure(
    void (*take)(roundel_status, const char* message, const char* name, const std::int32_t* ranks,
                 std::size_t rank_count)) {
  if (const auto failure = roundel::xla::copy_latest_failure()) {
    take(failure->status, failure->what(), failure->name.c_str(), failure->ranks.data(),
         failure->ranks.size());
  }
}
