#include "launcher/agent/lobby.h"

#include "net/authentication.h"
#include "net/socket.h"

namespace roundel::launcher {
namespace {

constexpr std::size_t kLargestNote = std::size_t{1} << 20;

}  // namespace

Lobby::Lobby()
    : address_("@roundel-lobby-" + net::random_token()),
      listener_(net::listen_at(net::Address::parse(address_))) {}

void Lobby::watch(net::Poller& patience) const {
  patience.watch(listener_);
  for (const Guest& guest : guests_) patience.watch(guest.line.socket());
}

std::vector<Note> Lobby::take() {
  while (File socket = net::accept_from(listener_)) {
    guests_.push_back({.line = net::Connection(std::move(socket), kLargestNote)});
  }
  std::vector<Note> notes;
  guests_.remove_if([&](Guest& guest) { return !hear(guest, notes); });
  return notes;
}

void Lobby::deliver(const Note& note) const {
  // A worker gets a few short notes between two that it answers, so there is always room.
  net::Poller none(Duration(), [] {});
  for (const Guest& guest : guests_) {
    if (guest.worker == note.worker) guest.line.send(note.text, none);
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
