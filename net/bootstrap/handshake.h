#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "net/machine.h"

// The two messages of the rendezvous. They are JSON, so that ranks of different versions can report
// the mismatch. The member names of `Hello`, `PeerInfo` and `Machine` are the JSON keys.
namespace roundel::net {

/// What rank 0 learns about each rank.
struct PeerInfo {
  std::string host;
  Machine machine;
  /// The CPUs in the rank's affinity mask.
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
  /// If set, the other fields are empty.
  std::optional<Error> refusal;
  /// Rank 0's.
  std::string host;
  bool is_one_machine = false;
  /// The number of rank 0's earlier calls of init.
  std::uint32_t generation = 0;
};

std::string encode(const Hello& hello);
std::string encode(const Welcome& welcome);
/// Both throw `wire::malformed`.
Hello decode_hello(std::span<const std::byte> message);
Welcome decode_welcome(std::span<const std::byte> message);

}  // namespace roundel::net
