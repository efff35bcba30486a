#include "launcher/agent/lobby.h"

#include "net/authentication.h"
#include "net/socket.h"

namespace roundel::launcher {
namespace {

constexpr std::size_t kLargestNote = std::size_t{1} << 20;

}  // namespace

Lobby::Lobby(net::EventLoop& loop)
    : loop_(loop),
      address_("@roundel-lobby-" + net::random_token()),
      listener_(loop, net::listen_at(net::Address::parse(address_))) {}

std::vector<Note> Lobby::take() {
  while (File socket = net::accept_from(listener_.file())) {
    guests_.push_back({.line = net::Connection(loop_, std::move(socket), kLargestNote)});
  }
  listener_.watch_readable();
  std::vector<Note> notes;
  guests_.remove_if([&](Guest& guest) { return !hear(guest, notes); });
  return notes;
}

void Lobby::deliver(const Note& note) const {
  // A worker gets a few short notes between two that it answers, so there is always room.
  for (const Guest& guest : guests_) {
    if (guest.worker == note.worker) guest.line.send_short(note.text);
  }
}

bool Lobby::hear(Guest& guest, std::vector<Note>& notes) try {
  while (auto message = guest.line.read()) {
    if (guest.worker) {
      notes.push_back({*guest.worker, std::move(*message)});
      continue;
    }
    guest.worker = parse_number<WorkerId>(*message);
    if (!guest.worker) return false;
  }
  return !guest.line.has_hung_up();
} catch (const Error&) {
  return false;
}

}  // namespace roundel::launcher
