#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "net/machine.h"

// The two messages of the rendezvous. They alone are JSON, so that ranks of different versions can
// still tell each other that they are.
namespace roundel::net {

/// What every rank learns about every other.
struct PeerInfo {
  std::string host;
  Machine machine;
  /// The processors that it may run on.
  std::vector<int> processors;
  /// Settings that must be the same on all ranks, by name.
  std::map<std::string, std::string> terms;
};

/// From each rank to rank 0.
struct Hello {
  std::string version;
  Rank rank = 0;
  Rank size = 0;
  PeerInfo introduction;
};

/// Rank 0's answer.
struct Welcome {
  /// If set, the rest is empty.
  std::optional<Error> refusal;
  std::vector<PeerInfo> ranks;
  /// How often rank 0 has been initialised before.
  std::uint32_t generation = 0;
};

std::string encode(const Hello& hello);
std::string encode(const Welcome& welcome);
/// Both throw `wire::malformed`.
Hello decode_hello(std::span<const std::byte> message);
Welcome decode_welcome(std::span<const std::byte> message);

}  // namespace roundel::net
