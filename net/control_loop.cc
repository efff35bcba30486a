#include "net/control_loop.h"

#include <unistd.h>

// Boost 1.74 uses std::exchange without including this.
#include <utility>
// clang-format off
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "base/limits.h"
#include "base/thread.h"

namespace roundel::net {
namespace {

namespace asio = boost::asio;
using Socket = asio::generic::stream_protocol::socket;
using Listeners = std::map<Channel, ControlLoop::Listener*>;

class ControlConnection : NonMovable {
 public:
  ControlConnection(asio::io_context& context, Link link, const Listeners& listeners)
      : peer_(link.peer), descriptor_(link.socket.get()), socket_(context), listeners_(listeners) {
    socket_.assign({Address::of(link.socket).family(), 0}, descriptor_);
    (void)link.socket.release();
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }

  void read() {
    const std::span<std::byte> space = reader_.space();
    socket_.async_read_some(asio::buffer(space.data(), space.size()),
                            [this](boost::system::error_code error, std::size_t size) {
                              if (error) return report_closed("its connection closed");
                              reader_.filled(size);
                              deliver();
                            });
  }

  void send(std::span<const std::byte> header, std::span<const std::byte> payload) {
    const std::scoped_lock lock(mutex_);
    const bool was_idle = backlog_.empty();
    const auto sent = was_idle ? send_some(descriptor_, header, payload) : std::size_t{0};
    if (!sent || *sent == header.size() + payload.size()) return;
    backlog_.insert(backlog_.end(), header.begin(), header.end());
    backlog_.insert(backlog_.end(), payload.begin(), payload.end());
    if (!was_idle) return;
    backlog_sent_ = *sent;
    asio::post(socket_.get_executor(), [this] { send_backlog(); });
  }

  bool has_backlog() {
    const std::scoped_lock lock(mutex_);
    return !closed_ && (!backlog_.empty() || has_unsent(descriptor_));
  }

 private:
  void deliver() {
    try {
      while (const auto frame = reader_.next()) {
        const auto listener = listeners_.find(frame->channel);
        if (listener == listeners_.end()) throw wire::malformed("unexpected channel");
        listener->second->on_message(peer_, frame->payload);
      }
      read();
    } catch (...) {
      report_closed(concat("its message could not be handled (", current_error().what(), ")"));
    }
  }

  void report_closed(std::string_view reason) {
    closed_ = true;
    for (const auto& [channel, listener] : listeners_) listener->on_closed(peer_, reason);
  }

  void send_backlog() {
    const std::scoped_lock lock(mutex_);
    const auto sent = send_some(descriptor_, std::span(backlog_).subspan(backlog_sent_), {});
    backlog_sent_ += sent.value_or(0);
    if (!sent || backlog_sent_ == backlog_.size()) {
      backlog_ = wire::Bytes();
      return;
    }
    socket_.async_wait(Socket::wait_write, [this](boost::system::error_code) { send_backlog(); });
  }

  Rank peer_;
  int descriptor_;
  /// The control thread's alone. Other threads write to the descriptor.
  Socket socket_;
  FrameReader reader_{limits::kMessageBytes};
  const Listeners& listeners_;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  wire::Bytes backlog_;
  std::size_t backlog_sent_ = 0;
};

}  // namespace

struct ControlLoop::State {
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  Listeners listeners;
  std::map<Rank, ControlConnection> connections;
  std::thread thread;
};

ControlLoop::ControlLoop(std::vector<Link> links) : state_(std::make_unique<State>()) {
  for (Link& link : std::exchange(links, {})) {
    const Rank peer = link.peer;
    state_->connections.try_emplace(peer, state_->context, std::move(link), state_->listeners);
  }
}

ControlLoop::~ControlLoop() {
  stop();
}

void ControlLoop::listen(Channel channel, Listener& listener) {
  state_->listeners.emplace(channel, &listener);
}

void ControlLoop::start() {
  for (auto& [peer, connection] : state_->connections) connection.read();
  state_->thread = start_thread("roundel-control", [this] { state_->context.run(); });
}

void ControlLoop::flush(Duration most) {
  Stopwatch watch;
  for (auto& [peer, connection] : state_->connections) {
    while (connection.has_backlog() && watch.elapsed() < most) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void ControlLoop::stop() {
  state_->context.stop();
  if (state_->thread.joinable()) state_->thread.join();
}

void ControlLoop::send(Rank to, Channel channel, std::span<const std::byte> message) {
  state_->connections.at(to).send(frame_header(channel, message.size()), message);
}

void ControlLoop::after(Duration delay, std::function<void()> action) {
  auto timer = std::make_shared<asio::steady_timer>(state_->context, delay);
  timer->async_wait([timer, action = std::move(action)](boost::system::error_code) { action(); });
}

void ControlLoop::close_after_fork() noexcept {
  for (const auto& [peer, connection] : state_->connections) ::close(connection.descriptor());
}

}  // namespace roundel::net
