#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <vector>

#include "base/non_movable.h"

namespace roundel {

/// The kernel ids of the threads that have been waiting for an operation for a while. Thread-safe.
class BlockedThreads {
 public:
  /// Lists the calling thread while it exists.
  class Entry : NonMovable {
   public:
    explicit Entry(BlockedThreads& threads) : threads_(threads) {
      const std::scoped_lock lock(threads_.mutex_);
      // glibc has `gettid` only from 2.30.
      position_ = threads_.ids_.insert(static_cast<pid_t>(::syscall(SYS_gettid)));
    }
    ~Entry() {
      const std::scoped_lock lock(threads_.mutex_);
      threads_.ids_.erase(position_);
    }

   private:
    BlockedThreads& threads_;
    std::multiset<int>::iterator position_;
  };

  [[nodiscard]] std::vector<int> ids() const {
    const std::scoped_lock lock(mutex_);
    return {ids_.begin(), ids_.end()};
  }

 private:
  mutable std::mutex mutex_;
  /// A signal handler may wait within a wait.
  std::multiset<int> ids_;
};

}  // namespace roundel
