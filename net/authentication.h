#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "net/address.h"
#include "net/connection.h"

// How every connection begins: both ends prove that they know the job's token, without sending it.
// So a caller can try addresses that may lead to a stranger.
//
//   caller:   its nonce
//   doorman:  its nonce, HMAC(token, "doorman", door, both nonces)
//   caller:   HMAC(token, "caller", door, both nonces), then its first message
namespace roundel::net {

/// 128 random bits, in hexadecimal.
std::string random_token();

struct Credentials {
  std::string token;
  /// Tells the job's listeners apart, since a wrong address may lead to another of them.
  std::string door;
};

/// What only someone with the token can say about `subject`.
std::string prove(const Credentials& credentials, std::string_view role, std::string_view subject);
/// Throws if the two differ, and takes the same time wherever they do.
void check_proof(std::string_view given, std::string_view due);

/// Admits the job's own callers at a listener, and drops all others. It never blocks.
class Acceptor {
 public:
  struct Guest {
    Connection line;
    std::string message;
  };

  /// When callers far outnumber those `expected`, the oldest are dropped.
  Acceptor(EventLoop& loop, File listener, Credentials credentials, std::size_t expected);

  [[nodiscard]] const File& listener() const { return listener_.file(); }
  /// Returns the clients that have authenticated and sent a message since the last call.
  std::vector<Guest> admit();

 private:
  struct Visitor {
    Connection line;
    /// Empty until it has sent its nonce.
    std::string due_proof;
    bool proven = false;
  };

  /// Returns its first message, once it has proven itself and sent that. Throws to have it dropped.
  std::optional<std::string> hear(Visitor& visitor) const;

  EventLoop& loop_;
  WatchedFile listener_;
  Credentials credentials_;
  std::size_t most_visitors_;
  std::list<Visitor> visitors_;
};

/// Calls a doorman at all addresses that it may have, again and again, and keeps the first
/// connection that works. Earlier addresses get a head start. It never blocks.
class Connector {
 public:
  Connector(EventLoop& loop, const std::vector<Address>& addresses, Credentials credentials);

  /// Returns the connection once it is ready for the first message.
  std::optional<Connection> advance();
  /// What has become of each address so far.
  [[nodiscard]] std::string account() const;

 private:
  struct Attempt {
    Address address;
    Clock::time_point next_try;
    Duration pause{};
    std::optional<Connection> line;
    /// Empty until it has connected.
    std::string nonce;
    std::string trouble = "no answer";
  };

  /// Returns whether the attempt has succeeded, and throws if it has failed.
  bool advance(Attempt& attempt) const;

  EventLoop& loop_;
  Credentials credentials_;
  std::vector<Attempt> attempts_;
};

}  // namespace roundel::net
