// The handlers that JAX registers with XLA's foreign function interface (FFI).

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "bindings/common/interrupt.h"
#include "bindings/common/request.h"
#include "bindings/xla/custom_call.h"
#include "third_party/xla_api.h"

namespace roundel::xla {
namespace {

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

class FrameAttributes final : public Attributes {
 public:
  explicit FrameAttributes(const Frame& frame) : all_(&frame.attributes) {}

  [[nodiscard]] std::string text(std::string_view name) const override {
    const auto& value = *static_cast<const Text*>(find(name, AttributeKind::string));
    return {value.data, value.size};
  }
  [[nodiscard]] std::int32_t integer(std::string_view name) const override {
    return *static_cast<const std::int32_t*>(scalar(name, DataType::int32));
  }
  [[nodiscard]] double real(std::string_view name) const override {
    return *static_cast<const double*>(scalar(name, DataType::float64));
  }

 private:
  [[nodiscard]] const void* find(std::string_view name, AttributeKind kind) const {
    for (std::int64_t i = 0; i < all_->count; ++i) {
      const Text& each = *all_->names[i];
      if (std::string_view(each.data, each.size) == name && all_->kinds[i] == kind) {
        return all_->values[i];
      }
    }
    reject("no attribute " + std::string(name));
  }

  [[nodiscard]] const void* scalar(std::string_view name, DataType type) const {
    const auto& found = *static_cast<const Scalar*>(find(name, AttributeKind::scalar));
    if (found.type != type) reject("the wrong type of attribute " + std::string(name));
    return found.value;
  }

  const AttributeList* all_;
};

/// XLA passes only an error's message on to Python, which fetches the other fields from here.
std::optional<Failure> latest_failure;
std::mutex latest_failure_mutex;

std::optional<Failure> copy_latest_failure() {
  const std::scoped_lock lock(latest_failure_mutex);
  return latest_failure;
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
  // Without the trait for command buffers, XLA calls the handler at each run. A CUDA graph would
  // replay the GPU's work, but not what the ranks agree on.
  metadata.traits = 0;
}

Error* handle(const Frame& frame, void (*run)(const CustomCall&), roundel_device device) try {
  if (frame.extensions != nullptr && frame.extensions->kind == ExtensionKind::metadata) {
    describe_handler(*reinterpret_cast<MetadataExtension*>(frame.extensions)->metadata);
    return nullptr;
  }
  check_version(frame);
  DeviceStream place;
  if (device == ROUNDEL_CUDA) {
    StreamArguments asked{.struct_size = sizeof(StreamArguments), .context = frame.context};
    if (Error* const error = frame.api->get_stream(&asked)) return error;
    place = DeviceStream::of_cuda(asked.stream);
  }
  TensorList operands;
  TensorList results;
  const FrameAttributes attributes(frame);
  run({.operands = read_buffers(frame.arguments, operands),
       .results = read_buffers(frame.results, results),
       .attributes = &attributes,
       .place = place});
  return nullptr;
} catch (const Failure& failure) {
  return report(*frame.api, failure);
} catch (const std::exception& error) {
  return report(*frame.api, Failure(ROUNDEL_SYSTEM_ERROR, error.what()));
}

}  // namespace

extern "C" ROUNDEL_API Error* roundel_jax_collective_cpu(const Frame* frame) {
  return handle(*frame, run_collective, ROUNDEL_CPU);
}

extern "C" ROUNDEL_API Error* roundel_jax_collective_cuda(const Frame* frame) {
  return handle(*frame, run_collective, ROUNDEL_CUDA);
}

extern "C" ROUNDEL_API Error* roundel_jax_reducer_cpu(const Frame* frame) {
  return handle(*frame, reduce_gradients, ROUNDEL_CPU);
}

extern "C" ROUNDEL_API Error* roundel_jax_reducer_cuda(const Frame* frame) {
  return handle(*frame, reduce_gradients, ROUNDEL_CUDA);
}

/// Passes the handler's latest failure to `take`, if there has been one.
extern "C" ROUNDEL_API void roundel_jax_latest_failure(
    void (*take)(roundel_status, const char* message, const char* name, const std::int32_t* ranks,
                 std::size_t rank_count)) {
  if (const auto failure = copy_latest_failure()) {
    take(failure->status, failure->what(), failure->name.c_str(), failure->ranks.data(),
         failure->ranks.size());
  }
}

}  // namespace roundel::xla
