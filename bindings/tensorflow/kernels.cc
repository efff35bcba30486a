#include "bindings/tensorflow/kernels.h"

#include <algorithm>
#include <array>
#include <thread>

#include "bindings/tensorflow/interrupt.h"
#include "bindings/tensorflow/pending_ops.h"

namespace roundel::tf {
namespace {

constexpr const char* kDevice = "CPU";

/// When TensorFlow inlines a function it adds a part such as "_12/" to the names, with a number
/// that depends on the rest of the graph. That may differ from rank to rank.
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

Node read_place(Construction* construction) {
  return {.process_set = int_attribute(construction, "process_set")};
}

Node read_join(Construction* construction) {
  Node node = read_place(construction);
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
  api().fail_construction(construction, Failure::current().status().get());
  return nullptr;
}

void destroy(void* node) {
  delete static_cast<Node*>(node);
}

template <typename Body>
void run_here(Context* context, Body body) try {
  body();
} catch (...) {
  const Failure failure = Failure::current();
  if (failure.code() == Code::cancelled) save_interrupt();
  api().fail(context, failure.status().get());
}

/// `done` points at a `std::function` that is gone once the kernel's function returns, so the C API
/// gives no way to finish later. The Python side makes every op blocking on a version of TensorFlow
/// where this layout has not been tested.
std::function<void()> keep(DoneCallback* done) {
  return *reinterpret_cast<const std::function<void()>*>(done);
}

void compute_collective(void* kernel, Context* context, DoneCallback* done) {
  const Node& node = *static_cast<const Node*>(kernel);
  if (node.blocking) {
    run_here(context, [&] {
      const Call call(node, context);
      check(roundel_run(&call.request(), call.timeout()));
    });
    return api().run_done(done);
  }
  PendingOps::instance().start(node, context, [context, done = keep(done)](const Failure* failure) {
    if (failure != nullptr) api().fail(context, failure->status().get());
    done();
  });
}

void compute_join(void* kernel, Context* context, DoneCallback* done) {
  const Node& node = *static_cast<const Node*>(kernel);
  const auto join = [context, process_set = node.process_set] {
    run_here(context, [&] {
      std::int32_t last = 0;
      check(roundel_join(process_set, read_number(context, 0), &last));
      write_number(context, 0, last);
    });
  };
  bool left_to_thread = false;
  run_here(context, [&] {
    if (node.blocking) return join();
    std::thread([join, done = keep(done)] {
      join();
      done();
    }).detach();
    left_to_thread = true;
  });
  if (!left_to_thread) api().run_done(done);
}

void compute_place(void* kernel, Context* context) {
  run_here(context, [&] {
    roundel_info info = ROUNDEL_INFO_INIT;
    check(roundel_get_info(&info));
    const std::vector<std::int32_t> ranks = ranks_of(static_cast<const Node*>(kernel)->process_set);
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

KernelBuilder* place_kernel(const char* op) {
  return api().new_kernel(op, kDevice, create<read_place>, compute_place, destroy);
}

}  // namespace roundel::tf
