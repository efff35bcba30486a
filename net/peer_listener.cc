#include "net/peer_listener.h"

#include <utility>

#include "base/thread.h"

namespace roundel::net {

PeerListener::PeerListener(File listener, Credentials credentials, std::size_t ranks,
                           std::function<void()> on_link)
    : acceptor_(loop_, std::move(listener), std::move(credentials), ranks),
      on_link_(std::move(on_link)),
      thread_(start_thread("roundel-accept", [this] { serve(); })) {}

PeerListener::~PeerListener() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  loop_.post();
  thread_.join();
}

std::vector<Link> PeerListener::take_links() {
  const std::scoped_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  return std::exchange(links_, {});
}

void PeerListener::serve() try {
  while (true) {
    loop_.wait(std::chrono::hours(1));
    std::vector<Acceptor::Client> clients = acceptor_.accept();
    const std::scoped_lock lock(mutex_);
    if (is_stopping_) return;
    for (Acceptor::Client& client : clients) {
      if (const auto peer = parse_number<Rank>(client.message)) {
        links_.push_back({*peer, client.connection.take_socket()});
      }
    }
    if (!clients.empty()) on_link_();
  }
} catch (...) {
  const std::scoped_lock lock(mutex_);
  failure_ = current_error();
  on_link_();
}

}  // namespace roundel::net
