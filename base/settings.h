#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/log.h"
#include "base/time.h"

namespace roundel {

/// The first two use shared memory within a host. The rest send everything one way.
enum class TransportKind : std::uint8_t {
  /// Between hosts, MPI if it has started the ranks, or else TCP.
  automatic,
  /// Between hosts, TCP. This is how Horovod's users ask to do without MPI.
  gloo,
  shm,
  mpi,
  tcp,
};

std::string to_text(TransportKind transport);
/// Throws, naming the variable, if it is none.
LogLevel read_log_level(const Variable& variable);

/// Everything that the environment can set, read once by init. docs/running.md explains each.
struct Settings {
  TransportKind transport = TransportKind::automatic;
  /// Empty for all.
  std::vector<std::string> interfaces;
  bool deterministic = false;
  std::size_t fusion_threshold = std::size_t{128} << 20;
  std::size_t cache_capacity = 1024;
  /// Jobs of this many ranks or more have a relay on each host; 0 is none.
  std::size_t relay_ranks = 32;
  /// The size of an outbox; 0 leaves it to the transport.
  std::size_t staging_bytes = 0;

  Timeout start_timeout = std::chrono::seconds(30);
  Timeout peer_timeout = std::chrono::seconds(60);
  Timeout deadlock_timeout = std::chrono::seconds(10);
  Timeout stall_warning = std::chrono::seconds(60);
  Timeout stall_deadline = std::chrono::seconds(1800);
  Timeout nccl_timeout = std::chrono::seconds(600);

  /// A path, or empty.
  std::string timeline;
  bool report = false;
  /// Only to say that it has no effect.
  bool autotune = false;
  LogSettings log;

  /// Throws, naming the variable, if a value makes no sense.
  static Settings from(const Environment& environment);
};

}  // namespace roundel
