#include "net/bootstrap/peer_failures.h"

#include <sys/socket.h>

#include <array>
#include <utility>

#include "base/wire.h"
#include "net/authentication.h"
#include "net/socket.h"

namespace roundel::net {
namespace {

constexpr std::size_t kMaxMessageBytes = 8192;

/// One datagram: an encoded `PeerFailure`, and its HMAC.
struct SignedReport {
  wire::Bytes body;
  std::string proof;
  static auto fields(auto& self) { return std::tie(self.body, self.proof); }
};

std::string sign(const wire::Bytes& body, const std::string& token) {
  return make_proof({.token = token, .service = "complaints"}, "rank", as_text(body));
}

std::optional<PeerFailure> decode(std::span<const std::byte> datagram,
                                  const std::string& token) try {
  const auto report = wire::decode<SignedReport>(datagram);
  check_proof(report.proof, sign(report.body, token));
  return wire::decode<PeerFailure>(report.body);
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

void report_peer_failure(const LaunchInfo& launch_info, Rank about, std::string_view message) {
  if (launch_info.agent.empty()) return;
  const std::vector<Rank>& ids = launch_info.launcher_ranks;
  const wire::Bytes body =
      wire::encode(PeerFailure{.from = ids.at(static_cast<std::size_t>(launch_info.rank)),
                               .about = ids.at(static_cast<std::size_t>(about)),
                               .message = std::string(message.substr(0, kMaxMessageBytes))});
  send_datagram(Address::parse(launch_info.agent),
                wire::encode(SignedReport{body, sign(body, launch_info.token)}));
}

PeerFailureListener::PeerFailureListener(EventLoop& loop, std::string_view address,
                                         std::string token)
    : token_(std::move(token)), socket_(loop, bind_datagrams(Address::parse(address))) {}

std::optional<PeerFailure> PeerFailureListener::take() {
  socket_.watch_readable();
  std::array<std::byte, 2 * kMaxMessageBytes> datagram{};
  for (ssize_t size = 0;
       (size = ::recv(socket_.get(), datagram.data(), datagram.size(), 0)) >= 0;) {
    if (auto failure = decode({datagram.data(), static_cast<std::size_t>(size)}, token_)) {
      return failure;
    }
  }
  return std::nullopt;
}

}  // namespace roundel::net
