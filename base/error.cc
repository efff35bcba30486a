#include "base/error.h"

#include <cerrno>
#include <new>
#include <system_error>
#include <utility>

namespace roundel {

Error::Error(ErrorCode code, const std::string& message, std::vector<Rank> ranks)
    : std::runtime_error(message), code_(code), ranks_(std::move(ranks)) {}

Error Error::about(std::string_view label, std::string_view name) const {
  Error error(code_, concat(escape_controls(label), ": ", what()), ranks_);
  error.name_ = name;
  return error;
}

Error errno_error(std::string_view attempt) {
  const std::string cause = std::generic_category().message(errno);
  return {ErrorCode::system, concat("cannot ", attempt, ": ", cause)};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::system, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::system, error.what()};
  } catch (...) {
    return {ErrorCode::system, "a callback threw an exception of unknown type"};
  }
}

}  // namespace roundel
