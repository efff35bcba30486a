#include "net/control_loop.h"

#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "base/limits.h"
#include "base/thread.h"

namespace roundel::net {

/// The link to one rank. Any thread may send; only the control thread reads.
class ControlLoop::Peer : NonMovable {
 public:
  Peer(ControlLoop& owner, Link link)
      : owner_(owner), rank_(link.peer), socket_(owner.loop_, std::move(link.socket)) {
    // A heartbeat cannot overtake the fragments that the kernel has already taken.
    limit_unsent(socket_.file(), 2 * kFragmentBytes);
    socket_.watch_readable([this] { read(); });
  }

  [[nodiscard]] int descriptor() const { return socket_.get(); }

  void send(const Frame& frame) {
    const std::scoped_lock lock(mutex_);
    write(frame);
    start_draining();
  }

  void send_bulk(Channel channel, BulkMessage message) {
    const std::scoped_lock lock(mutex_);
    bulk_.emplace_back(channel, std::move(message));
    // The peer then learns that a message is on its way before anything overtakes it.
    if (bulk_.size() == 1) write_bulk_frame();
    start_draining();
  }

  bool has_backlog() {
    const std::scoped_lock lock(mutex_);
    return !closed_ && (is_draining_ || has_unsent(descriptor()));
  }

 private:
  void read() try {
    File attachment;
    const auto size = receive_some(descriptor(), reader_.space(), attachment);
    if (!size) return report_closed("its connection closed");
    reader_.filled(*size);
    while (const auto frame = reader_.next()) dispatch(*frame);
    socket_.watch_readable([this] { read(); });
  } catch (const std::bad_alloc&) {
    owner_.report_(current_error());
    report_closed("there was no memory for its message");
  } catch (...) {
    report_closed(concat("its message could not be handled (", current_error().what(), ")"));
  }

  void dispatch(const Frame& frame) {
    if (frame.channel != Channel::fragment) {
      return listener_of(frame.channel).on_message(rank_, frame.payload);
    }
    owner_.last_fragment_at_ = Clock::now();
    auto message = reassembler_.add(frame.payload);
    if (!message) return;
    Listener& listener = listener_of(message->channel);
    if (message->is_truncated) return listener.on_truncated_message(rank_, message->bytes);
    listener.on_bulk_message(rank_, std::move(message->bytes));
  }

  [[nodiscard]] Listener& listener_of(Channel channel) const {
    const auto found = owner_.listeners_.find(channel);
    if (found == owner_.listeners_.end()) throw wire::malformed("unexpected channel");
    return *found->second;
  }

  void report_closed(std::string_view reason) {
    closed_ = true;
    for (const auto& [channel, listener] : owner_.listeners_) listener->on_closed(rank_, reason);
  }

  void write(const Frame& frame) {
    const FrameHeader header = frame_header(frame.channel, frame.payload.size());
    if (backlog_.empty()) {
      const auto sent = send_some(descriptor(), header, frame.payload);
      if (!sent || *sent == header.size() + frame.payload.size()) return;
      backlog_sent_ = *sent;
    }
    backlog_.insert(backlog_.end(), header.begin(), header.end());
    backlog_.insert(backlog_.end(), frame.payload.begin(), frame.payload.end());
  }

  void write_bulk_frame() {
    const Frame frame = bulk_.front().next();
    if (frame.channel == Channel::fragment) owner_.last_fragment_at_ = Clock::now();
    write(frame);
    if (bulk_.front().is_done()) bulk_.pop_front();
  }

  void start_draining() {
    if ((backlog_.empty() && bulk_.empty()) || std::exchange(is_draining_, true)) return;
    owner_.loop_.post([this] { drain(); });
  }

  /// Sends at most one new fragment, so that the other links and the timers get their turns.
  void drain() {
    const std::scoped_lock lock(mutex_);
    if (closed_) bulk_.clear();
    if (!backlog_.empty()) {
      const auto sent = send_some(descriptor(), std::span(backlog_).subspan(backlog_sent_), {});
      backlog_sent_ += sent.value_or(0);
      if (!sent || backlog_sent_ == backlog_.size()) backlog_ = wire::Bytes();
    }
    if (backlog_.empty() && !bulk_.empty()) write_bulk_frame();
    is_draining_ = !backlog_.empty() || !bulk_.empty();
    if (is_draining_) socket_.watch_writable([this] { drain(); });
  }

  ControlLoop& owner_;
  Rank rank_;
  WatchedFile socket_;
  FrameReader reader_{limits::kMessageBytes};
  Reassembler reassembler_{limits::kMessageBytes};
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;
  /// The frames that the socket has not taken in full.
  wire::Bytes backlog_;
  std::size_t backlog_sent_ = 0;
  std::deque<Fragmenter> bulk_;
  bool is_draining_ = false;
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
    while (peer->has_backlog() && (stopwatch.elapsed() < limit || is_moving_bulk(limit))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void ControlLoop::stop() {
  loop_.stop();
  if (thread_.joinable()) thread_.join();
}

void ControlLoop::send(Rank to, Channel channel, std::span<const std::byte> message) {
  peers_.at(to)->send({channel, message});
}

void ControlLoop::send_bulk(Rank to, Channel channel, BulkMessage message) {
  peers_.at(to)->send_bulk(channel, std::move(message));
}

void ControlLoop::close_after_fork() noexcept {
  for (const auto& [rank, peer] : peers_) ::close(peer->descriptor());
}

}  // namespace roundel::net
