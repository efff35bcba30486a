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

/// The value of ROUNDEL_CPU_OPERATIONS. `automatic` and `gloo` use shared memory within each host.
/// The other values send all data through the one transport that they name.
enum class TransportKind : std::uint8_t {
  /// Between hosts, MPI if it has started the ranks, or else TCP.
  automatic,
  /// Between hosts, TCP. This is how Horovod's users ask to do without MPI.
  gloo,
  shm,
  mpi,
  tcp,
};

/// What a guard does when it finds something.
enum class GuardMode : std::uint8_t { off, warn, raise };

std::string to_text(GuardMode mode);
std::string to_text(TransportKind transport);
/// Throws, naming the variable, if its value is not a log level.
LogLevel read_log_level(const Variable& variable);

/// Everything that the environment can set, read once by init. See docs/reference/settings.md.
struct Settings {
  TransportKind transport = TransportKind::automatic;
  /// The network interfaces that the job may use. Empty allows all.
  std::vector<std::string> interfaces;
  /// Whether to initialize MPI even though mpirun has not started the ranks.
  bool initialize_mpi = false;
  bool deterministic = false;
  std::size_t fusion_threshold = std::size_t{128} << 20;
  std::size_t cache_capacity = 1024;
  /// Jobs with at least this many ranks have a relay on each host. 0 turns relays off.
  std::size_t relay_ranks = 32;
  /// The size of a transport's outbox. 0 selects the transport's default.
  std::size_t staging_bytes = 0;

  Timeout start_timeout = std::chrono::seconds(30);
  Timeout peer_timeout = std::chrono::seconds(60);
  Timeout deadlock_timeout = std::chrono::seconds(10);
  Timeout stall_warning = std::chrono::seconds(60);
  Timeout stall_deadline = std::chrono::seconds(1800);
  Timeout nccl_timeout = std::chrono::seconds(600);

  GuardMode replica_check = GuardMode::warn;
  GuardMode finite_check = GuardMode::warn;

  /// The path of the timeline, or empty for none.
  std::string timeline;
  bool report = false;
  /// Horovod's setting, which is read only to warn that it has no effect.
  bool autotune = false;
  LogSettings log;

  /// Throws, naming the variable, if a value makes no sense.
  static Settings from(const Environment& environment);
};

}  // namespace roundel
