#include "base/settings.h"

#include <array>
#include <limits>
#include <string_view>

#include "base/limits.h"
#include "base/text.h"

namespace roundel {
namespace {

constexpr auto kTransports = std::to_array<std::string_view>({"auto", "gloo", "shm", "mpi", "tcp"});
constexpr auto kGuardModes = std::to_array<std::string_view>({"off", "warn", "raise"});
constexpr auto kLevels =
    std::to_array<std::string_view>({"trace", "debug", "info", "warning", "error", "fatal"});

}  // namespace

std::string to_text(GuardMode mode) {
  return std::string(kGuardModes.at(static_cast<std::size_t>(mode)));
}

std::string to_text(TransportKind transport) {
  return std::string(kTransports.at(static_cast<std::size_t>(transport)));
}

LogLevel read_log_level(const Variable& variable) {
  return static_cast<LogLevel>(variable.choice(kLevels));
}

Settings Settings::from(const Environment& environment) {
  const auto read_size = [&](std::string_view name, std::size_t max, std::size_t& field) {
    if (const auto variable = environment.setting(name)) {
      field = static_cast<std::size_t>(variable->integer(0, static_cast<std::int64_t>(max)));
    }
  };
  const auto read_timeout = [&](std::string_view name, Timeout& field) {
    if (const auto variable = environment.setting(name)) field = variable->timeout();
  };
  const auto read_mode = [&](std::string_view name, GuardMode& field) {
    if (const auto variable = environment.setting(name)) {
      field = static_cast<GuardMode>(variable->choice(kGuardModes));
    }
  };
  const auto is_on = [&](std::string_view name) {
    const auto variable = environment.setting(name);
    return variable && variable->is_on();
  };

  Settings settings;
  if (const auto transport = environment.setting("CPU_OPERATIONS")) {
    settings.transport = static_cast<TransportKind>(transport->choice(kTransports));
  }
  if (const auto interfaces = environment.setting("NETWORK_INTERFACES")) {
    settings.interfaces = split(interfaces->value, ',');
  }
  settings.initialize_mpi = is_on("INITIALIZE_MPI");
  settings.deterministic = is_on("DETERMINISTIC");
  read_size("FUSION_THRESHOLD", std::numeric_limits<std::int64_t>::max(),
            settings.fusion_threshold);
  read_size("CACHE_CAPACITY", limits::kCacheSlots, settings.cache_capacity);
  read_size("RELAY_RANKS", limits::kRanks, settings.relay_ranks);
  read_size("STAGING_BYTES", std::size_t{1} << 30, settings.staging_bytes);

  read_timeout("START_TIMEOUT", settings.start_timeout);
  read_timeout("PEER_TIMEOUT", settings.peer_timeout);
  read_timeout("DEADLOCK_TIMEOUT", settings.deadlock_timeout);
  read_timeout("STALL_CHECK_TIME_SECONDS", settings.stall_warning);
  read_timeout("STALL_SHUTDOWN_TIME_SECONDS", settings.stall_deadline);
  read_timeout("NCCL_TIMEOUT", settings.nccl_timeout);
  if (is_on("STALL_CHECK_DISABLE")) settings.stall_warning = settings.stall_deadline = std::nullopt;

  read_mode("REPLICA_CHECK", settings.replica_check);
  read_mode("FINITE_CHECK", settings.finite_check);

  if (const auto path = environment.setting("TIMELINE"); path && path->value != "DYNAMIC") {
    settings.timeline = path->value;
  }
  settings.report = is_on("REPORT");
  settings.autotune = is_on("AUTOTUNE");
  if (const auto level = environment.setting("LOG_LEVEL")) {
    settings.log.level = read_log_level(*level);
  }
  settings.log.hide_time = is_on("LOG_HIDE_TIME");
  return settings;
}

}  // namespace roundel
