// The one function that XLA calls, for every collective in a compiled program.

#include "bindings/xla/call.h"
#include "bindings/xla/failure.h"

namespace roundel::xla {
namespace {

Code code_of(roundel_status status) {
  switch (status) {
    case ROUNDEL_INVALID_ARGUMENT: return Code::invalid_argument;
    case ROUNDEL_TIMEOUT: return Code::deadline_exceeded;
    case ROUNDEL_ABORTED: return Code::aborted;
    case ROUNDEL_PEER_LOST: return Code::unavailable;
    case ROUNDEL_INTERRUPTED: return Code::cancelled;
    default: return Code::failed_precondition;
  }
}

Error* report(const Api& api, const Failure& failure) {
  tell_python(failure);
  ErrorArguments arguments{.struct_size = sizeof(ErrorArguments),
                           .extensions = nullptr,
                           .message = failure.what(),
                           .code = code_of(failure.status)};
  return api.create_error(&arguments);
}

void check_version(const Frame& frame) {
  const Version& theirs = frame.api->version;
  if (theirs.major == kMajorVersion && frame.struct_size >= sizeof(Frame)) return;
  throw Failure(ROUNDEL_SYSTEM_ERROR, "Roundel cannot use version " + std::to_string(theirs.major) +
                                          "." + std::to_string(theirs.minor) + " of XLA's FFI");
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
