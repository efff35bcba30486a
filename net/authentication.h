#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "net/connection.h"

// Every connection starts with this handshake, in which both ends prove that they know the job's
// token without sending it. A client can therefore safely try addresses that lead elsewhere.
//
//   client: its nonce
//   server: its nonce, HMAC(token, server role, service, both nonces)
//   client: HMAC(token, client role, service, both nonces), then its first message
namespace roundel::net {

/// 128 random bits, in hexadecimal.
std::string random_token();

struct Credentials {
  std::string token;
  /// Distinguishes the job's listeners, because a wrong address may lead to another one of them.
  std::string service;

  /// For a service that each rank listens for.
  [[nodiscard]] Credentials of_rank(Rank rank) const {
    return {token, concat(service, ", rank ", rank)};
  }
};

/// Returns the HMAC of `role`, the service and `subject`, keyed with the token.
std::string make_proof(const Credentials& credentials, std::string_view role,
                       std::string_view subject);
/// Compares in constant time, and throws if the proofs differ.
void check_proof(std::string_view given, std::string_view expected);

/// The server side of the handshake: accepts clients that have the job's token and drops all
/// others. It never blocks, and runs on its event loop's thread.
class Acceptor {
 public:
  struct Client {
    Connection connection;
    std::string message;
  };

  /// If pending clients far outnumber the `expected` count, the oldest are dropped.
  Acceptor(EventLoop& loop, File listener, Credentials credentials, std::size_t expected);

  [[nodiscard]] const File& listener() const { return listener_.file(); }
  /// Returns the clients that have authenticated and sent a message since the last call.
  std::vector<Client> accept();

 private:
  struct PendingClient {
    Connection connection;
    /// Empty until the client has sent its nonce.
    std::string expected_proof;
    bool is_authenticated = false;
  };

  /// Returns the client's first message once that has arrived. Throws if the handshake fails.
  std::optional<std::string> advance_handshake(PendingClient& client) const;

  EventLoop& loop_;
  WatchedFile listener_;
  Credentials credentials_;
  std::size_t max_pending_;
  std::list<PendingClient> pending_;
};

/// The client side of the handshake, on its event loop's thread: retries all addresses of a server,
/// starting the earlier ones sooner, and keeps the first connection that authenticates.
class Connector {
 public:
  Connector(EventLoop& loop, const std::vector<Address>& addresses, Credentials credentials);

  /// Returns the connection once it is ready for the first message.
  std::optional<Connection> advance();
  /// The blocking form of `advance`. Returns nothing if `waiter` times out.
  std::optional<Connection> connect(Waiter& waiter);
  /// Lists the last error of each address.
  [[nodiscard]] std::string describe_attempts() const;

 private:
  struct Attempt {
    Address address;
    Clock::time_point next_try;
    Duration backoff{};
    std::optional<Connection> connection;
    /// Empty until the socket has connected.
    std::string nonce;
    std::string last_error = "no answer";
  };

  /// Returns whether the attempt has succeeded, and throws if it has failed.
  bool advance(Attempt& attempt) const;

  EventLoop& loop_;
  Credentials credentials_;
  std::vector<Attempt> attempts_;
};

}  // namespace roundel::net
