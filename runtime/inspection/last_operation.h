#pragma once

#include <mutex>
#include <string>

#include "base/descriptor.h"

namespace roundel {

/// The operation that this rank has finished last. Only the executor's current worker may `set` it,
/// and any thread may read it.
class LastOperation {
 public:
  void set(const SharedDescriptor& descriptor) {
    if (descriptor == descriptor_) return;
    const std::scoped_lock lock(mutex_);
    descriptor_ = descriptor;
  }

  /// Empty if there is none.
  [[nodiscard]] std::string label() const {
    const std::scoped_lock lock(mutex_);
    return descriptor_ ? descriptor_->label() : "";
  }

 private:
  mutable std::mutex mutex_;
  SharedDescriptor descriptor_;
};

}  // namespace roundel
