#include "net/bootstrap/peer_failures.h"

#include <sys/socket.h>

#include <array>
#include <utility>

#include "base/wire.h"
#include "net/authentication.h"
#include "net/socket.h"

namespace roundel::net {
namespace {

constexpr std::size_t kMostMessageBytes = 8192;

Credentials credentials_of(const std::string& token) {
  return {.token = token, .door = "complaints"};
}

std::optional<PeerFailure> decode(std::span<const std::byte> datagram,
                                  const std::string& token) try {
  wire::Reader signed_body(datagram);
  const auto body = signed_body.read<wire::Bytes>();
  check_proof(signed_body.read<std::string>(), prove(credentials_of(token), "rank", as_text(body)));
  wire::Reader in(body);
  return PeerFailure{in.read<Rank>(), in.read<Rank>(), in.read<std::string>()};
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

void report_peer_failure(const LaunchInfo& launch_info, Rank about, std::string_view message) {
  if (launch_info.agent.empty()) return;
  wire::Bytes body;
  wire::Writer out(body);
  for (const Rank rank : {launch_info.rank, about}) {
    out.write(launch_info.launcher_ranks.at(static_cast<std::size_t>(rank)));
  }
  out.write(std::string(message.substr(0, kMostMessageBytes)));

  wire::Bytes datagram;
  wire::Writer signed_body(datagram);
  signed_body.write(body, prove(credentials_of(launch_info.token), "rank", as_text(body)));
  send_datagram(Address::parse(launch_info.agent), datagram);
}

PeerFailureListener::PeerFailureListener(EventLoop& loop, std::string_view address,
                                         std::string token)
    : token_(std::move(token)), socket_(loop, bind_datagrams(Address::parse(address))) {}

std::optional<PeerFailure> PeerFailureListener::take() {
  socket_.watch_readable();
  std::array<std::byte, 2 * kMostMessageBytes> datagram{};
  for (ssize_t size = 0;
       (size = ::recv(socket_.get(), datagram.data(), datagram.size(), 0)) >= 0;) {
    if (auto complaint = decode({datagram.data(), static_cast<std::size_t>(size)}, token_)) {
      return complaint;
    }
  }
  return std::nullopt;
}

}  // namespace roundel::net
