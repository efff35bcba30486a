#include "net/authentication.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/utils.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "base/limits.h"
#include "net/socket.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kNonceBytes = 32;
constexpr std::size_t kProofBytes = crypto_auth_hmacsha256_BYTES;
constexpr std::size_t kMostStrangers = 64;
constexpr Duration kHeadStart = 150ms;

const unsigned char* raw(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

std::string random_token() {
  std::array<unsigned char, kNonceBytes / 2> bytes{};
  if (::getentropy(bytes.data(), bytes.size()) != 0) throw errno_error("get random bytes");
  std::array<char, kNonceBytes + 1> text{};
  return sodium_bin2hex(text.data(), text.size(), bytes.data(), bytes.size());
}

std::string prove(const Credentials& credentials, std::string_view role, std::string_view subject) {
  const std::string claim = concat(role, " ", credentials.door, " ", subject);
  std::array<unsigned char, kProofBytes> proof{};
  crypto_auth_hmacsha256_state state{};
  crypto_auth_hmacsha256_init(&state, raw(credentials.token), credentials.token.size());
  crypto_auth_hmacsha256_update(&state, raw(claim), claim.size());
  crypto_auth_hmacsha256_final(&state, proof.data());
  return {proof.begin(), proof.end()};
}

void check_proof(std::string_view given, std::string_view due) {
  if (given.size() == due.size() && sodium_memcmp(raw(given), raw(due), due.size()) == 0) return;
  throw Error(ErrorCode::peer, "what answers there does not have this job's token");
}

Acceptor::Acceptor(EventLoop& loop, File listener, Credentials credentials, std::size_t expected)
    : loop_(loop),
      listener_(loop, std::move(listener)),
      credentials_(std::move(credentials)),
      most_visitors_(expected + kMostStrangers) {}

std::vector<Acceptor::Guest> Acceptor::admit() {
  if (File socket = listener_ ? accept_from(listener_.file()) : File()) {
    visitors_.push_back({.line = Connection(loop_, std::move(socket), kProofBytes)});
  }
  listener_.watch_readable();
  std::vector<Guest> guests;
  visitors_.remove_if([&](Visitor& visitor) {
    try {
      std::optional<std::string> message = hear(visitor);
      if (!message) return visitor.line.has_hung_up();
      guests.push_back({std::move(visitor.line), std::move(*message)});
      return true;
    } catch (const Error&) {
      return true;
    }
  });
  if (visitors_.size() > most_visitors_) visitors_.pop_front();
  return guests;
}

std::optional<std::string> Acceptor::hear(Visitor& visitor) const {
  while (auto message = visitor.line.read()) {
    if (visitor.proven) return message;
    if (visitor.due_proof.empty()) {
      if (message->size() != kNonceBytes) throw wire::malformed("it is no nonce");
      const std::string nonce = random_token();
      const std::string nonces = *message + nonce;
      visitor.due_proof = prove(credentials_, "caller", nonces);
      visitor.line.send_short(concat(nonce, prove(credentials_, "doorman", nonces)));
    } else {
      check_proof(*message, visitor.due_proof);
      visitor.line.set_max_message_bytes(limits::kMessageBytes);
      visitor.proven = true;
    }
  }
  return std::nullopt;
}

Connector::Connector(EventLoop& loop, const std::vector<Address>& addresses,
                     Credentials credentials)
    : loop_(loop), credentials_(std::move(credentials)) {
  for (const Address& address : addresses) {
    const Duration delay = std::ssize(attempts_) * kHeadStart;
    attempts_.push_back({address, Clock::now() + delay});
    loop_.after(delay);
  }
}

std::optional<Connection> Connector::advance() {
  for (Attempt& attempt : attempts_) {
    try {
      if (advance(attempt) && attempt.line) return std::move(attempt.line);
    } catch (const Error& error) {
      const Duration pause = std::min<Duration>(attempt.pause * 9 / 8 + 1ms, 50ms);
      attempt = {attempt.address, Clock::now() + pause, pause, std::nullopt, "", error.what()};
      loop_.after(pause);
    }
  }
  return std::nullopt;
}

bool Connector::advance(Attempt& attempt) const {
  if (Clock::now() < attempt.next_try) return false;
  if (!attempt.line) {
    attempt.line.emplace(loop_, begin_connect(attempt.address), kNonceBytes + kProofBytes);
  }
  Connection& line = *attempt.line;
  if (attempt.nonce.empty()) {
    if (!is_connected(line.socket().file())) {
      line.socket().watch_writable();
      return false;
    }
    line.send_short(attempt.nonce = random_token());
  }
  const std::optional<std::string> answer = line.read();
  if (line.has_hung_up()) throw Error(ErrorCode::peer, "it hung up");
  if (!answer) return false;
  const std::string nonces = attempt.nonce + answer->substr(0, kNonceBytes);
  check_proof(answer->substr(std::min(answer->size(), kNonceBytes)),
              prove(credentials_, "doorman", nonces));
  line.send_short(prove(credentials_, "caller", nonces));
  line.set_max_message_bytes(limits::kMessageBytes);
  return true;
}

std::string Connector::account() const {
  std::vector<std::string> parts;
  for (const Attempt& attempt : attempts_) {
    parts.push_back(concat(attempt.address, ": ", attempt.trouble));
  }
  return join(parts, "; ");
}

}  // namespace roundel::net
