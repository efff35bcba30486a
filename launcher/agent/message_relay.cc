#include "launcher/agent/message_relay.h"

#include <utility>

namespace roundel::launcher {
namespace {

constexpr std::size_t kMaxWorkerMessageBytes = std::size_t{1} << 20;

}  // namespace

MessageRelay::MessageRelay(net::EventLoop& loop, std::string address)
    : loop_(loop),
      address_(std::move(address)),
      listener_(loop, net::listen_at(net::Address::parse(address_))) {}

std::vector<WorkerMessage> MessageRelay::take() {
  while (File socket = net::accept_from(listener_.file())) {
    clients_.push_back({net::Connection(loop_, std::move(socket), kMaxWorkerMessageBytes)});
    was_used_ = true;
  }
  listener_.watch_readable();
  std::vector<WorkerMessage> messages;
  clients_.remove_if([&](Client& client) { return !receive(client, messages); });
  return messages;
}

void MessageRelay::deliver(const WorkerMessage& message) const {
  // Only a few short messages are ever unanswered, so the socket always has room.
  for (const Client& client : clients_) {
    if (client.worker == message.worker) client.connection.send_short(message.text);
  }
}

bool MessageRelay::receive(Client& client, std::vector<WorkerMessage>& messages) try {
  while (auto text = client.connection.read()) {
    if (client.worker) {
      messages.push_back({*client.worker, std::move(*text)});
      continue;
    }
    client.worker = parse_number<WorkerId>(*text);
    if (!client.worker) return false;
  }
  return !client.connection.has_hung_up();
} catch (const Error&) {
  return false;
}

}  // namespace roundel::launcher
