// The C functions for the job, its process sets, its collectives and its plans.

#include <roundel.h>

#include <algorithm>

#include "bindings/c/arguments.h"
#include "bindings/c/process.h"
#include "bindings/c/requests.h"
#include "bindings/c/status.h"
#include "runtime/init/transports.h"

using namespace roundel;

namespace {

std::shared_ptr<Engine> engine() {
  return Process::instance().engine();
}

ThreadDescription describe_threads(const roundel_options& given) {
  roundel_threads threads{};
  given.describe_threads(given.context, &threads);
  const auto program = to_span(threads.program, threads.program_count, "program");
  const auto background = to_span(threads.background, threads.background_count, "background");
  return {.stacks = threads.stacks != nullptr ? threads.stacks : "",
          .program = {program.begin(), program.end()},
          .background = {background.begin(), background.end()},
          .is_active = threads.is_active != 0};
}

InitOptions to_options(const roundel_options& given) {
  InitOptions options{.members = to_ranks(given.members)};
  for (const roundel_ranks& set :
       to_span(given.process_sets, given.process_set_count, "process_sets")) {
    options.process_sets.push_back(to_ranks(set));
  }
  if (given.interrupted != nullptr) {
    options.interrupted = [given] { return given.interrupted(given.context) != 0; };
  }
  if (given.describe_threads != nullptr) {
    options.describe_threads = [given] { return describe_threads(given); };
  }
  return options;
}

}  // namespace

const char* roundel_version() {
  return ROUNDEL_VERSION;
}

int roundel_mpi_built() {
  bool built = false;
  guarded([&] { built = has_mpi_plugin(); });
  return built ? 1 : 0;
}

int roundel_nccl_built() {
  int version = 0;
  guarded([&] { version = nccl_plugin_version(); });
  return version;
}

roundel_status roundel_init(const roundel_options* options) {
  return guarded([&] {
    Process::instance().init(options != nullptr ? to_options(read_versioned(options, "options"))
                                                : InitOptions());
  });
}

roundel_status roundel_shutdown() {
  return guarded([] { Process::instance().leave(); });
}

roundel_status roundel_retire() {
  return guarded([] { Process::instance().shutdown(ShutdownMode::retire); });
}

int roundel_is_initialized() {
  return Process::instance().find_engine() ? 1 : 0;
}

int32_t roundel_rank() {
  const auto engine = Process::instance().find_engine();
  return engine ? engine->placement().rank : -1;
}

int32_t roundel_size() {
  const auto engine = Process::instance().find_engine();
  return engine ? engine->placement().size : -1;
}

roundel_status roundel_get_info(roundel_info* info) {
  return guarded([&] {
    // Unlike the rest, this also works in the child of a fork: data loaders ask for their rank.
    auto found = Process::instance().find_engine();
    if (!found) found = engine();
    const Placement& place = found->placement();
    const std::optional<bool> mpi = found->job().mpi_multithreaded;
    const roundel_info all{.rank = place.rank,
                           .size = place.size,
                           .local_rank = place.local_rank,
                           .local_size = place.local_size,
                           .cross_rank = place.cross_rank,
                           .cross_size = place.cross_size,
                           .homogeneous = place.homogeneous ? 1 : 0,
                           .mpi_enabled = mpi ? 1 : 0,
                           .mpi_multithreaded = mpi.value_or(false) ? 1 : 0};
    write_versioned(info, all, "info");
  });
}

roundel_status roundel_abort(const char* reason) {
  return guarded([&] {
    // Truncate a long reason rather than fail the abort.
    const std::string_view text = reason != nullptr ? reason : "no reason given";
    engine()->abort(text.substr(0, limits::kReasonBytes));
  });
}

roundel_status roundel_reset(double timeout, int* undid_abort) {
  return guarded([&] {
    const bool undid = engine()->reset(to_timeout(timeout));
    if (undid_abort != nullptr) *undid_abort = undid ? 1 : 0;
  });
}

roundel_status roundel_switch_timeline(const char* path) {
  return guarded([&] {
    engine()->recorder().switch_timeline(path != nullptr ? std::optional<std::string>(path)
                                                         : std::nullopt);
  });
}

roundel_status roundel_report(const char** json) {
  thread_local std::string text;
  return guarded([&] {
    const char*& result = required(json, "json");
    text = engine()->recorder().report();
    result = text.c_str();
  });
}

roundel_status roundel_add_process_set(roundel_ranks members, int32_t* id) {
  return guarded([&] {
    int32_t& result = required(id, "id");
    result = engine()->add_set(to_ranks(members));
  });
}

roundel_status roundel_remove_process_set(int32_t id) {
  return guarded([&] { engine()->remove_set(id); });
}

roundel_status roundel_process_set_ranks(int32_t id, int32_t* ranks, size_t capacity,
                                         size_t* count) {
  return guarded([&] {
    const SharedSet set = engine()->find_set(id);
    required(count, "count") = set->size();
    if (capacity == 0) return;
    std::copy_n(set->ranks.begin(), std::min(capacity, set->size()), &required(ranks, "ranks"));
  });
}

roundel_status roundel_group_create(roundel_ranks members, const char* name, double timeout,
                                    int32_t* id) {
  static_assert(ROUNDEL_FIRST_GROUP == kFirstGroupId);
  return guarded([&] {
    int32_t& result = required(id, "id");
    result = engine()->add_group(to_ranks(members), to_name(name, "the name"), to_timeout(timeout));
  });
}

roundel_status roundel_group_destroy(int32_t id) {
  return guarded([&] { engine()->remove_group(id); });
}

roundel_status roundel_group_extend_deadline(int32_t id, double timeout) {
  return guarded([&] { engine()->extend_deadline(id, to_timeout(timeout)); });
}

size_t roundel_dtype_size(roundel_dtype dtype) {
  const bool is_known = dtype >= 0 && dtype <= static_cast<int>(DType::last);
  return is_known ? size_of(static_cast<DType>(dtype)) : 0;
}

roundel_status roundel_run(const roundel_request* request, double timeout) {
  return guarded([&] {
    const auto runtime = engine();
    runtime->run(to_task(request, *runtime), to_timeout(timeout));
  });
}

roundel_status roundel_submit(const roundel_request* request, roundel_handle* handle) {
  return guarded([&] {
    const auto runtime = engine();
    const OperationId id = runtime->submit(to_task(request, *runtime), handle == nullptr);
    if (handle != nullptr) *handle = static_cast<roundel_handle>(id);
  });
}

roundel_status roundel_wait(roundel_handle handle, double timeout) {
  return guarded([&] { engine()->wait(OperationId{handle}, to_timeout(timeout)); });
}

roundel_status roundel_wait_on_stream(roundel_handle handle, void* stream, double timeout) {
  return guarded(
      [&] { engine()->wait_on_stream(OperationId{handle}, stream, to_timeout(timeout)); });
}

roundel_status roundel_poll(roundel_handle handle, int* done) {
  return guarded([&] { required(done, "done") = engine()->poll(OperationId{handle}) ? 1 : 0; });
}

roundel_status roundel_join(int32_t process_set, double timeout, int32_t* last) {
  return guarded([&] {
    const Rank rank = engine()->join(process_set, to_timeout(timeout));
    if (last != nullptr) *last = rank;
  });
}

roundel_status roundel_release(roundel_handle handle) {
  return guarded([&] { engine()->release(OperationId{handle}); });
}

roundel_status roundel_check() {
  return guarded([] { engine()->check_accepts_requests(); });
}

roundel_status roundel_stream_device(void* stream, int32_t* device_index) {
  return guarded([&] {
    int32_t& result = required(device_index, "device_index");
    if (stream == nullptr) throw invalid_argument("the stream is null, which names no GPU");
    result = cuda::Gpu::ordinal_of(static_cast<cuda::Stream>(stream));
  });
}

roundel_status roundel_stream_copy(void* to, const void* from, size_t bytes, int32_t device_index,
                                   void* stream) {
  return guarded([&] {
    if (bytes == 0) return;
    engine()->cuda().copy(&required(static_cast<std::byte*>(to), "to"),
                          &required(static_cast<const std::byte*>(from), "from"), bytes,
                          {.ordinal = device_index, .stream = stream});
  });
}

struct roundel_plan {  // NOLINT(readability-identifier-naming): as roundel.h names it.
  Plan plan;
  int gpu;
};

roundel_status roundel_plan_create(const roundel_request* request, double timeout,
                                   roundel_plan** plan) {
  return guarded([&] {
    roundel_plan*& result = required(plan, "plan");
    const auto runtime = engine();
    const Task task = to_task(request, *runtime, /*is_plan=*/true);
    const int gpu = task.work.gpu.ordinal;
    result = new roundel_plan{
        runtime->create_plan(task.set, *task.work.descriptor, gpu, to_timeout(timeout)), gpu};
  });
}

roundel_status roundel_plan_launch(const roundel_plan* plan, const roundel_tensor* inputs,
                                   const roundel_tensor* outputs, void* stream) {
  return guarded([&] {
    const auto runtime = engine();
    Work work = to_work(required(plan, "plan").plan, inputs, outputs, runtime->placement().rank);
    work.gpu = {.ordinal = plan->gpu, .stream = stream};
    runtime->launch(plan->plan, work);
  });
}

void roundel_plan_destroy(roundel_plan* plan) {
  delete plan;
}
