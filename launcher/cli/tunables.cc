#include "launcher/cli/tunables.h"

#include <array>

#include "base/environment.h"
#include "base/settings.h"
#include "base/text.h"

namespace roundel::launcher {
namespace {

using enum Tunable::Kind;

constexpr auto kTunables = std::to_array<Tunable>({
    {"--fusion-threshold-mb", "FUSION_THRESHOLD", "params.fusion_threshold_mb", megabytes,
     "The most that is fused into one batch (128; 0 for no fusion)"},
    {"--cache-capacity", "CACHE_CAPACITY", "params.cache_capacity", count,
     "How many tensors' descriptions a rank can repeat by number (1024)"},
    {"--no-stall-check,!--stall-check", "STALL_CHECK_DISABLE", "stall_check.enabled",
     inverted_toggle, "Neither warn of nor fail what some ranks never call"},
    {"--stall-check-warning-time-seconds", "STALL_CHECK_TIME_SECONDS",
     "stall_check.warning_time_seconds", number, "When to warn of such an operation (60)"},
    {"--stall-check-shutdown-time-seconds", "STALL_SHUTDOWN_TIME_SECONDS",
     "stall_check.shutdown_time_seconds", number, "When to fail it (1800; 0 is never)"},
    {"--log-level", "LOG_LEVEL", "logging.level", log_level,
     "trace, debug, info, warning (the default), error or fatal"},
    {"--log-without-timestamp,!--log-with-timestamp", "LOG_HIDE_TIME", "logging.with_timestamp",
     inverted_toggle, "Leave the time out of Roundel's log lines"},
    {"--log-hide-timestamp,!--no-log-hide-timestamp", "LOG_HIDE_TIME", "logging.hide_timestamp",
     toggle, "The same, by its older name"},
    {"--timeline-filename", "TIMELINE", "timeline.filename", text,
     "Have rank 0 write when each rank reached each operation, for Perfetto"},
    {"--report,!--no-report", "REPORT", "timeline.report", toggle,
     "End with a table of who waited for whom, and of the costliest tensors"},
    {"--torch-backend", "TORCH_BACKEND", "library_options.torch_backend", torch_backend,
     "Have torch.distributed use Roundel in place of Gloo and NCCL"},

    {"--cycle-time-ms", "CYCLE_TIME", "params.cycle_time_ms", number},
    {"--hierarchical-allreduce,!--no-hierarchical-allreduce", "HIERARCHICAL_ALLREDUCE",
     "params.hierarchical_allreduce", toggle},
    {"--hierarchical-allgather,!--no-hierarchical-allgather", "HIERARCHICAL_ALLGATHER",
     "params.hierarchical_allgather", toggle},
    {"--torus-allreduce,!--no-torus-allreduce", "TORUS_ALLREDUCE", "params.torus_allreduce",
     toggle},
    {"--autotune,!--no-autotune", "AUTOTUNE", "autotune.enabled", toggle},
    {"--autotune-log-file", "AUTOTUNE_LOG", "autotune.log_file", text},
    {"--autotune-warmup-samples", "AUTOTUNE_WARMUP_SAMPLES", "autotune.warmup_samples", count},
    {"--autotune-steps-per-sample", "AUTOTUNE_STEPS_PER_SAMPLE", "autotune.steps_per_sample",
     count},
    {"--autotune-bayes-opt-max-samples", "AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
     "autotune.bayes_opt_max_samples", count},
    {"--autotune-gaussian-process-noise", "AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
     "autotune.gaussian_process_noise", number},
    {"--timeline-mark-cycles,!--no-timeline-mark-cycles", "TIMELINE_MARK_CYCLES",
     "timeline.mark_cycles", toggle},
    {"--mpi-threads-disable,!--no-mpi-threads-disable", "MPI_THREADS_DISABLE",
     "library_options.mpi_threads_disable", toggle},
    {"--num-nccl-streams", "NUM_NCCL_STREAMS", "library_options.num_nccl_streams", count},
    {"--thread-affinity", "THREAD_AFFINITY", "library_options.thread_affinity", text},
    {"--gloo-timeout-seconds", "GLOO_TIMEOUT_SECONDS", "library_options.gloo_timeout_seconds",
     number},
});

}  // namespace

const char* Tunable::placeholder() const {
  switch (kind) {
    case log_level: return "LEVEL";
    case torch_backend: return "roundel";
    default: return "N";
  }
}

std::string Tunable::convert(const std::string& written) const {
  const Variable given{"the value", written};
  constexpr double kMebibyte = 1 << 20;
  constexpr std::int64_t kMaxCount = 1'000'000;
  static constexpr auto kTorchBackends = std::to_array<std::string_view>({"roundel"});
  switch (kind) {
    case count: return to_text(given.integer(0, kMaxCount));
    case number: return to_text(given.number());
    case megabytes:
      return to_text(static_cast<std::int64_t>(std::min(given.number(), 1e9) * kMebibyte));
    case log_level: read_log_level(given); return written;
    case torch_backend: return std::string(kTorchBackends.at(given.choice(kTorchBackends)));
    default: return written;
  }
}

std::span<const Tunable> tunables() {
  return kTunables;
}

}  // namespace roundel::launcher
