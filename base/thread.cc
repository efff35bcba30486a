#include "base/thread.h"

#include <pthread.h>

#include <csignal>
#include <memory>
#include <utility>

#include "base/non_movable.h"

namespace roundel {
namespace {

/// Blocks signals while it exists. A thread created meanwhile inherits the mask from its very
/// start.
class SignalsBlocked : NonMovable {
 public:
  SignalsBlocked() {
    sigset_t signals;
    sigfillset(&signals);
    // Blocking these would bypass the application's crash handler.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_SETMASK, &signals, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

std::future<void> run_detached(const char* name, std::function<void()> call) {
  const auto task = std::make_shared<std::packaged_task<void()>>(
      [call = std::move(call)]() mutable { std::exchange(call, nullptr)(); });
  std::future<void> end = task->get_future();
  start_thread(name, [task] { (*task)(); }).detach();
  return end;
}

}  // namespace roundel
