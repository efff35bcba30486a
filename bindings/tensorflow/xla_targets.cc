// The custom-call targets of functions with jit_compile=True. They use the calling convention that
// XLA calls API_VERSION_STATUS_RETURNING_UNIFIED, because the FFI that JAX uses is missing from the
// older supported versions of TensorFlow.

#include <array>
#include <optional>
#include <string>

#include "bindings/common/interrupt.h"
#include "bindings/tensorflow/api.h"
#include "bindings/tensorflow/rank_info.h"
#include "bindings/tensorflow/xla_config.h"

namespace roundel::tf {
namespace {

using Body = void(const xla::CustomCall&);

void run_join(const xla::CustomCall& call) {
  std::array<std::int32_t, 1> last{};
  throw_if_failed(roundel_join(call.attributes->integer("process_set"),
                               call.attributes->real("timeout"), last.data()));
  call.write(call.results.front(), std::as_bytes(std::span(last)));
}

void read_rank_info(const xla::CustomCall& call) {
  const std::array values = rank_info(call.attributes->integer("process_set"));
  call.write(call.results.front(), std::as_bytes(std::span(values)));
}

const char* error_class(Code code) {
  switch (code) {
    case Code::cancelled: return "CancelledError";
    case Code::invalid_argument: return "InvalidArgumentError";
    case Code::deadline_exceeded: return "DeadlineExceededError";
    case Code::failed_precondition: return "FailedPreconditionError";
    case Code::aborted: return "AbortedError";
    default: return "UnknownError";
  }
}

/// Reports the exception that is being handled. XLA turns each into an InternalError, so the
/// message names the class that an op would have raised.
void report_current(CallStatus* status) {
  const OpError error = OpError::current();
  if (error.code() == Code::cancelled) defer_interrupt();
  std::string message = std::string("Roundel's ") + error_class(error.code()) + ": " + error.what();
  if (void* const set_failure = find_symbol(kSetCallFailure)) {
    reinterpret_cast<SetCallFailure*>(set_failure)(status, message.data(), message.size());
  } else {
    // Older builds hide that function. Their custom_call_status_internal.h gives the layout.
    *reinterpret_cast<std::optional<std::string>*>(status) = std::move(message);
  }
}

/// The operands start with the token and the run-time numbers, and the results with the token.
constexpr std::size_t kLeadingOperands = 2;
constexpr std::size_t kLeadingResults = 1;

void run_body(Body* body, const XlaConfig& config, void* const* operands, void* const* results,
              const DeviceStream& place) {
  std::vector<double> numbers(config.number_count());
  place.copy(numbers.data(), operands[1], numbers.size() * sizeof(double));
  XlaArguments arguments(config, std::move(numbers), operands + kLeadingOperands,
                         results + kLeadingResults);
  body({.operands = arguments.operands(),
        .results = arguments.results(),
        .attributes = &arguments,
        .place = place});
}

/// `output` points to the only result, or else to a table of the results.
template <Body* kBody>
void on_cpu(void* output, void** operands, const char* text, std::size_t size,
            CallStatus* status) try {
  const XlaConfig& config = XlaConfig::of({text, size});
  void* const* const results = config.result_count() == 0 ? &output : static_cast<void**>(output);
  run_body(kBody, config, operands, results, {});
} catch (...) {
  report_current(status);
}

/// `buffers` has the operands, and then the results.
template <Body* kBody>
void on_gpu(void* stream, void** buffers, const char* text, std::size_t size,
            CallStatus* status) try {
  const XlaConfig& config = XlaConfig::of({text, size});
  run_body(kBody, config, buffers, buffers + kLeadingOperands + config.operand_count(),
           DeviceStream::of_cuda(stream));
} catch (...) {
  report_current(status);
}

template <Body* kBody>
void register_target(const XlaApi& xla, const std::string& name) {
  xla.register_target(xla.registry(), name, reinterpret_cast<void*>(on_cpu<kBody>), "Host");
  xla.register_target(xla.registry(), name, reinterpret_cast<void*>(on_gpu<kBody>), "CUDA");
}

std::string register_targets() try {
  const XlaApi xla;
  register_target<xla::run_collective>(xla, "roundel_collective");
  register_target<xla::reduce_gradients>(xla, "roundel_reducer");
  register_target<run_join>(xla, "roundel_join");
  register_target<read_rank_info>(xla, "roundel_rank_info");
  return {};
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace
}  // namespace roundel::tf

/// Returns why the targets could not be registered, or an empty string.
extern "C" ROUNDEL_API const char* roundel_tensorflow_register_xla_targets() {
  static const std::string problem = roundel::tf::register_targets();
  return problem.c_str();
}
