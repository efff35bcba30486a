// The FFI handler that XLA calls for every collective in a compiled program.

#include <mutex>

#include "bindings/common/interrupt.h"
#include "bindings/xla/call.h"

namespace roundel::xla {
namespace {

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

Error* handle(const Frame& frame) try {
  if (frame.extensions != nullptr && frame.extensions->kind == ExtensionKind::metadata) {
    describe_handler(*reinterpret_cast<MetadataExtension*>(frame.extensions)->metadata);
  } else {
    check_version(frame);
    Call(frame).run();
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
  return roundel::xla::handle(*frame);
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
