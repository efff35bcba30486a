#include "net/control_loop.h"

#include <unistd.h>

#include <atomic>
#include <mutex>

#include "base/limits.h"
#include "base/thread.h"

namespace roundel::net {

/// The link to one rank. Any thread may send; only the control thread reads.
class ControlLoop::Peer : NonMovable {
 public:
  Peer(ControlLoop& owner, Link link)
      : owner_(owner), rank_(link.peer), socket_(owner.loop_, std::move(link.socket)) {
    socket_.watch_readable([this] { read(); });
  }

  [[nodiscard]] int descriptor() const { return socket_.get(); }

  void send(std::span<const std::byte> header, std::span<const std::byte> payload) {
    const std::scoped_lock lock(mutex_);
    const bool was_idle = backlog_.empty();
    const auto sent = was_idle ? send_some(descriptor(), header, payload) : std::size_t{0};
    if (!sent || *sent == header.size() + payload.size()) return;
    backlog_.insert(backlog_.end(), header.begin(), header.end());
    backlog_.insert(backlog_.end(), payload.begin(), payload.end());
    if (!was_idle) return;
    backlog_sent_ = *sent;
    owner_.loop_.post([this] { send_backlog(); });
  }

  bool has_backlog() {
    const std::scoped_lock lock(mutex_);
    return !closed_ && (!backlog_.empty() || has_unsent(descriptor()));
  }

 private:
  void read() try {
    File attachment;
    const auto size = receive_some(descriptor(), reader_.space(), attachment);
    if (!size) return report_closed("its connection closed");
    reader_.filled(*size);
    while (const auto frame = reader_.next()) {
      const auto listener = owner_.listeners_.find(frame->channel);
      if (listener == owner_.listeners_.end()) throw wire::malformed("unexpected channel");
      listener->second->on_message(rank_, frame->payload);
    }
    socket_.watch_readable([this] { read(); });
  } catch (...) {
    report_closed(concat("its message could not be handled (", current_error().what(), ")"));
  }

  void report_closed(std::string_view reason) {
    closed_ = true;
    for (const auto& [channel, listener] : owner_.listeners_) listener->on_closed(rank_, reason);
  }

  void send_backlog() {
    const std::scoped_lock lock(mutex_);
    const auto sent = send_some(descriptor(), std::span(backlog_).subspan(backlog_sent_), {});
    backlog_sent_ += sent.value_or(0);
    if (!sent || backlog_sent_ == backlog_.size()) {
      backlog_ = wire::Bytes();
    } else {
      socket_.watch_writable([this] { send_backlog(); });
    }
  }

  ControlLoop& owner_;
  Rank rank_;
  WatchedFile socket_;
  FrameReader reader_{limits::kMessageBytes};
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  wire::Bytes backlog_;
  std::size_t backlog_sent_ = 0;
};

ControlLoop::ControlLoop(std::vector<Link> links) {
  for (Link& link : std::exchange(links, {})) {
    const Rank rank = link.peer;
    peers_.try_emplace(rank, std::make_unique<Peer>(*this, std::move(link)));
  }
}

ControlLoop::~ControlLoop() {
  stop();
}

void ControlLoop::start() {
  thread_ = start_thread("roundel-control", [this] { loop_.run(); });
}

void ControlLoop::flush(Duration limit) {
  Stopwatch stopwatch;
  for (const auto& [rank, peer] : peers_) {
    while (peer->has_backlog() && stopwatch.elapsed() < limit) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void ControlLoop::stop() {
  loop_.stop();
  if (thread_.joinable()) thread_.join();
}

void ControlLoop::send(Rank to, Channel channel, std::span<const std::byte> message) {
  peers_.at(to)->send(frame_header(channel, message.size()), message);
}

void ControlLoop::close_after_fork() noexcept {
  for (const auto& [rank, peer] : peers_) ::close(peer->descriptor());
}

}  // namespace roundel::net
