#include "net/authentication.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/utils.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "base/limits.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;

/// These strings, and the services' names, must not change: ranks of different versions have to
/// authenticate before they can report the mismatch.
constexpr std::string_view kClientRole = "caller";
constexpr std::string_view kServerRole = "doorman";
constexpr std::size_t kNonceBytes = 32;
constexpr std::size_t kProofBytes = crypto_auth_hmacsha256_BYTES;
constexpr std::size_t kMaxUnexpectedClients = 64;
constexpr Duration kAttemptDelay = 150ms;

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

std::string make_proof(const Credentials& credentials, std::string_view role,
                       std::string_view subject) {
  const std::string claim = concat(role, " ", credentials.service, " ", subject);
  std::array<unsigned char, kProofBytes> proof{};
  crypto_auth_hmacsha256_state state{};
  crypto_auth_hmacsha256_init(&state, raw(credentials.token), credentials.token.size());
  crypto_auth_hmacsha256_update(&state, raw(claim), claim.size());
  crypto_auth_hmacsha256_final(&state, proof.data());
  return {proof.begin(), proof.end()};
}

void check_proof(std::string_view given, std::string_view expected) {
  const std::size_t size = expected.size();
  if (given.size() == size && sodium_memcmp(raw(given), raw(expected), size) == 0) return;
  throw Error(ErrorCode::peer, "what answers there does not have this job's token");
}

Acceptor::Acceptor(EventLoop& loop, File listener, Credentials credentials, std::size_t expected)
    : loop_(loop),
      listener_(loop, std::move(listener)),
      credentials_(std::move(credentials)),
      max_pending_(expected + kMaxUnexpectedClients) {}

std::vector<Acceptor::Client> Acceptor::accept() {
  if (File socket = listener_ ? accept_from(listener_.file()) : File()) {
    pending_.push_back({.connection = Connection(loop_, std::move(socket), kProofBytes)});
  }
  listener_.watch_readable();
  std::vector<Client> clients;
  pending_.remove_if([&](PendingClient& client) {
    try {
      std::optional<std::string> message = advance_handshake(client);
      if (!message) return client.connection.has_hung_up();
      clients.push_back({std::move(client.connection), std::move(*message)});
      return true;
    } catch (const Error&) {
      return true;
    }
  });
  if (pending_.size() > max_pending_) pending_.pop_front();
  return clients;
}

std::optional<std::string> Acceptor::advance_handshake(PendingClient& client) const {
  while (auto message = client.connection.read()) {
    if (client.is_authenticated) return message;
    if (client.expected_proof.empty()) {
      if (message->size() != kNonceBytes) throw wire::malformed("it is no nonce");
      const std::string nonce = random_token();
      const std::string nonces = *message + nonce;
      client.expected_proof = make_proof(credentials_, kClientRole, nonces);
      client.connection.send_short(concat(nonce, make_proof(credentials_, kServerRole, nonces)));
    } else {
      check_proof(*message, client.expected_proof);
      client.connection.set_max_message_bytes(limits::kMessageBytes);
      client.is_authenticated = true;
    }
  }
  return std::nullopt;
}

Connector::Connector(EventLoop& loop, const std::vector<Address>& addresses,
                     Credentials credentials)
    : loop_(loop), credentials_(std::move(credentials)) {
  for (const Address& address : addresses) {
    const Duration delay = std::ssize(attempts_) * kAttemptDelay;
    attempts_.push_back({address, Clock::now() + delay});
    loop_.after(delay);
  }
}

std::optional<Connection> Connector::advance() {
  for (Attempt& attempt : attempts_) {
    try {
      if (advance(attempt) && attempt.connection) return std::move(attempt.connection);
    } catch (const Error& error) {
      const Duration backoff = std::min<Duration>(attempt.backoff * 9 / 8 + 1ms, 50ms);
      attempt = {attempt.address, Clock::now() + backoff, backoff, std::nullopt, "", error.what()};
      loop_.after(backoff);
    }
  }
  return std::nullopt;
}

std::optional<Connection> Connector::connect(Waiter& waiter) {
  std::optional<Connection> connection = advance();
  while (!connection && waiter.wait()) connection = advance();
  return connection;
}

bool Connector::advance(Attempt& attempt) const {
  if (Clock::now() < attempt.next_try) return false;
  if (!attempt.connection) {
    attempt.connection.emplace(loop_, begin_connect(attempt.address), kNonceBytes + kProofBytes);
  }
  Connection& connection = *attempt.connection;
  if (attempt.nonce.empty()) {
    if (!is_connected(connection.socket().file())) {
      connection.socket().watch_writable();
      return false;
    }
    connection.send_short(attempt.nonce = random_token());
  }
  const std::optional<std::string> answer = connection.read();
  if (connection.has_hung_up()) throw Error(ErrorCode::peer, "it hung up");
  if (!answer) return false;
  const std::string nonces = attempt.nonce + answer->substr(0, kNonceBytes);
  check_proof(answer->substr(std::min(answer->size(), kNonceBytes)),
              make_proof(credentials_, kServerRole, nonces));
  connection.send_short(make_proof(credentials_, kClientRole, nonces));
  connection.set_max_message_bytes(limits::kMessageBytes);
  return true;
}

std::string Connector::describe_attempts() const {
  std::vector<std::string> parts;
  for (const Attempt& attempt : attempts_) {
    parts.push_back(concat(attempt.address, ": ", attempt.last_error));
  }
  return join(parts, "; ");
}

}  // namespace roundel::net
