#include "bindings/tensorflow/kernels.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "bindings/common/interrupt.h"
#include "bindings/tensorflow/pending_ops.h"

namespace roundel::tf {
namespace {

constexpr const char* kDevice = "CPU";

/// The exception of the signal handler that last ended a wait on this thread. It is a plain pointer
/// because a destructor would run without the GIL.
thread_local PyObject* saved_interrupt = nullptr;

/// When TensorFlow inlines a function, it adds a part such as "_12/" to the node names. The number
/// depends on the rest of the graph and may differ between ranks, so this removes such parts.
std::string without_counters(std::string_view path) {
  std::string name;
  for (std::size_t slash = 0; (slash = path.find('/')) != std::string_view::npos;
       path.remove_prefix(slash + 1)) {
    const bool is_counter =
        path.starts_with('_') && path.find_first_not_of("0123456789", 1) == slash;
    if (!is_counter) name += path.substr(0, slash + 1);
  }
  return name += path;
}

std::int32_t int_attribute(Construction* construction, const char* name) {
  std::int32_t value = 0;
  checked(api().int_attribute, construction, name, &value);
  return value;
}

bool bool_attribute(Construction* construction, const char* name) {
  unsigned char value = 0;
  checked(api().bool_attribute, construction, name, &value);
  return value != 0;
}

Node read_process_set(Construction* construction) {
  return {.process_set = int_attribute(construction, "process_set")};
}

Node read_join(Construction* construction) {
  Node node = read_process_set(construction);
  node.blocking = bool_attribute(construction, "blocking");
  return node;
}

template <roundel_collective kCollective>
Node read_collective(Construction* construction) {
  Node node = read_join(construction);
  node.collective = kCollective;
  if (kCollective == ROUNDEL_ALLREDUCE || kCollective == ROUNDEL_REDUCESCATTER) {
    node.op = int_attribute(construction, "reduce_op");
  }
  if (kCollective == ROUNDEL_BROADCAST) node.root = int_attribute(construction, "root_rank");
  if (kCollective == ROUNDEL_SEND || kCollective == ROUNDEL_RECV) {
    node.root = int_attribute(construction, "peer");
  }
  if (bool_attribute(construction, "named_after_node")) {
    const StringView name = api().node_name(construction);
    node.default_name = without_counters({name.data, name.size});
  }
  return node;
}

template <Node (*kRead)(Construction*)>
void* create(Construction* construction) try {
  return new Node(kRead(construction));
} catch (...) {
  api().fail_construction(construction, OpError::current().status().get());
  return nullptr;
}

void destroy(void* node) {
  delete static_cast<Node*>(node);
}

/// Runs `body`, and reports any exception as the error of the op.
template <typename Body>
void run_guarded(Context* context, Body body) try {
  body();
} catch (...) {
  const OpError error = OpError::current();
  if (error.code() == Code::cancelled) {
    const GilLock gil;
    Py_DecRef(std::exchange(saved_interrupt, take_exception()));
  }
  api().fail(context, error.status().get());
}

/// `done` points to a `std::function` that is destroyed when the compute function returns, so the C
/// API cannot finish a kernel later. Copying it relies on that undocumented layout, so
/// roundel.tensorflow makes every op blocking on versions of TensorFlow that have not been tested.
std::function<void()> copy_callback(DoneCallback* done) {
  return *reinterpret_cast<const std::function<void()>*>(done);
}

void compute_collective(void* kernel, Context* context, DoneCallback* done) {
  const Node& node = *static_cast<const Node*>(kernel);
  if (node.blocking) {
    run_guarded(context, [&] {
      const Call call(node, context);
      throw_if_failed(roundel_run(&call.request(), call.timeout()));
    });
    return api().run_done(done);
  }
  const Finish finish = [context, done = copy_callback(done)](const OpError* error) {
    if (error != nullptr) api().fail(context, error->status().get());
    done();
  };
  PendingOps::instance().start(node, context, finish);
}

void compute_join(void* kernel, Context* context, DoneCallback* done) {
  const Node& node = *static_cast<const Node*>(kernel);
  const auto join = [context, process_set = node.process_set] {
    run_guarded(context, [&] {
      std::int32_t last = 0;
      throw_if_failed(roundel_join(process_set, read_number(context, 0), &last));
      write_number(context, 0, last);
    });
  };
  bool is_deferred = false;
  run_guarded(context, [&] {
    if (node.blocking) return join();
    std::thread([join, done = copy_callback(done)] {
      join();
      done();
    }).detach();
    is_deferred = true;
  });
  if (!is_deferred) api().run_done(done);
}

void compute_rank_info(void* kernel, Context* context) {
  run_guarded(context, [&] {
    roundel_info info = ROUNDEL_INFO_INIT;
    throw_if_failed(roundel_get_info(&info));
    const std::vector<std::int32_t> ranks =
        process_set_ranks(static_cast<const Node*>(kernel)->process_set);
    const std::int32_t included = std::ranges::binary_search(ranks, info.rank) ? 1 : 0;
    int index = 0;
    for (const std::int32_t value : {info.rank, info.local_rank, info.local_size,
                                     static_cast<std::int32_t>(ranks.size()), included}) {
      write_number(context, index++, value);
    }
  });
}

}  // namespace

KernelBuilder* collective_kernel(const char* op, roundel_collective collective) {
  static constexpr std::array kCreators{
      create<read_collective<ROUNDEL_ALLREDUCE>>,     create<read_collective<ROUNDEL_ALLGATHER>>,
      create<read_collective<ROUNDEL_BROADCAST>>,     create<read_collective<ROUNDEL_ALLTOALL>>,
      create<read_collective<ROUNDEL_REDUCESCATTER>>, create<read_collective<ROUNDEL_BARRIER>>,
      create<read_collective<ROUNDEL_SEND>>,          create<read_collective<ROUNDEL_RECV>>};
  return api().new_async_kernel(op, kDevice, kCreators.at(static_cast<std::size_t>(collective)),
                                compute_collective, destroy);
}

KernelBuilder* join_kernel(const char* op) {
  return api().new_async_kernel(op, kDevice, create<read_join>, compute_join, destroy);
}

KernelBuilder* rank_info_kernel(const char* op) {
  return api().new_kernel(op, kDevice, create<read_process_set>, compute_rank_info, destroy);
}

}  // namespace roundel::tf

/// Raises this thread's saved exception, if any. Python calls it, with the GIL, after an op has
/// failed with CancelledError.
extern "C" ROUNDEL_API void roundel_tensorflow_raise_interrupt() {
  roundel::restore_exception(std::exchange(roundel::tf::saved_interrupt, nullptr));
}
