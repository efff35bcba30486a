#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include "bindings/python/native/python.h"

namespace roundel::python {

/// Answers the runtime's `describe_threads` callback.
///
/// It normally calls `roundel._threads`. If native code keeps the GIL, the stacks come from
/// `faulthandler` instead, which reads them without it.
class ThreadDescriber {
 public:
  /// Needs the GIL. Call it before the first `describe`; later calls do nothing.
  void prepare();
  /// Must be called without the GIL, by one thread at a time. The result is valid until the next
  /// call.
  roundel_threads describe();

 private:
  struct Description {
    std::string stacks;
    std::vector<std::int32_t> program;
    std::vector<std::int32_t> background;
    bool is_active = false;
  };

  [[nodiscard]] Description call_python() const;
  [[nodiscard]] std::string dump_without_gil();

  Ref describe_;
  /// `faulthandler`'s signal handler, and the file in memory that it writes to.
  void (*dump_)(int) = nullptr;
  int dump_file_ = -1;
  /// Valid while a thread is waiting for the GIL.
  std::future<Description> pending_;
  Description latest_;
};

}  // namespace roundel::python
