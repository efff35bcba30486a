// Asio is slow to compile, so no other file includes it. Boost 1.74 relies on <utility>, which
// event_loop.h includes first.
#include "net/event_loop.h"

#include <sys/epoll.h>

#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/error.h"

namespace roundel::net {

namespace asio = boost::asio;
using AsioDescriptor = asio::posix::stream_descriptor;

struct EventLoop::State {
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

void EventLoop::run() {
  state_->context.run();
}

void EventLoop::stop() {
  state_->context.stop();
}

void EventLoop::wait(Duration limit) {
  state_->context.run_one_for(limit);
  state_->context.poll();
}

void EventLoop::post(Callback callback) {
  asio::post(state_->context, std::move(callback));
}

void EventLoop::after(Duration delay, Callback callback) {
  auto timer = std::make_shared<asio::steady_timer>(state_->context, delay);
  timer->async_wait([timer, call = std::move(callback)](boost::system::error_code) { call(); });
}

struct WatchedFile::State : NonMovable, std::enable_shared_from_this<State> {
  struct Watch {
    bool is_pending = false;
    EventLoop::Callback callback;
  };

  State(asio::io_context& context, File owned)
      : file(std::move(owned)), descriptor(context, file.get()) {}
  ~State() { descriptor.release(); }

  /// Asio's epoll is edge-triggered, but each `async_wait` makes the kernel check the descriptor
  /// again. For a file that epoll refuses, such as /dev/null, the wait completes at once.
  void watch(AsioDescriptor::wait_type event, EventLoop::Callback callback) {
    watches.at(event).callback = std::move(callback);
    if (std::exchange(watches.at(event).is_pending, true)) return;
    descriptor.async_wait(event, [weak = weak_from_this(), event](boost::system::error_code) {
      const std::shared_ptr<State> self = weak.lock();
      const Watch fired = self ? std::exchange(self->watches.at(event), {}) : Watch();
      if (fired.callback) fired.callback();
    });
  }

  File file;
  AsioDescriptor descriptor;
  std::array<Watch, 2> watches;
};

WatchedFile::WatchedFile(EventLoop& loop, File file) {
  if (!file) return;
  state_ = std::make_shared<State>(loop.state_->context, std::move(file));
  state_->descriptor.native_non_blocking(true);
  watch_readable();
}

const File& WatchedFile::file() const {
  static const File closed;
  return state_ ? state_->file : closed;
}

void WatchedFile::watch_readable(EventLoop::Callback callback) const {
  if (state_) state_->watch(AsioDescriptor::wait_read, std::move(callback));
}

void WatchedFile::watch_writable(EventLoop::Callback callback) const {
  if (state_) state_->watch(AsioDescriptor::wait_write, std::move(callback));
}

File WatchedFile::release() {
  const std::shared_ptr<State> state = std::move(state_);
  return state ? std::move(state->file) : File();
}

File writability_of(int descriptor) {
  File epoll = File::checked(::epoll_create1(EPOLL_CLOEXEC), "watch a stream");
  epoll_event event{.events = EPOLLOUT, .data = {}};
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
    throw errno_error("watch a stream");
  }
  return epoll;
}

bool Waiter::wait() {
  if (on_wait_) on_wait_();
  if (timeout_ && stopwatch_.elapsed() >= *timeout_) return false;
  loop_->wait();
  return true;
}

}  // namespace roundel::net
