// The ops' CPU kernels, signatures and shapes, which are registered when TensorFlow loads this
// library.

#include <limits>
#include <thread>
#include <utility>
#include <vector>

#include "bindings/common/graph_guard.h"
#include "bindings/common/interrupt.h"
#include "bindings/tensorflow/gradients.h"
#include "bindings/tensorflow/pending_ops.h"
#include "bindings/tensorflow/rank_info.h"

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

Node read_ready(Construction* construction) {
  Node node = read_collective<ROUNDEL_ALLREDUCE>(construction);
  node.compression = int_attribute(construction, "compression");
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

/// Runs a kernel whose body waits for other ranks. In a graph, it gets a thread of its own.
template <void (*kBody)(const Node&, Context*)>
void compute_waiting(void* kernel, Context* context, DoneCallback* done) {
  const Node& node = *static_cast<const Node*>(kernel);
  bool is_deferred = false;
  run_guarded(context, [&] {
    if (node.blocking) return kBody(node, context);
    std::thread([&node, context, done = copy_callback(done)] {
      run_guarded(context, [&] { kBody(node, context); });
      done();
    }).detach();
    is_deferred = true;
  });
  if (!is_deferred) api().run_done(done);
}

void join(const Node& node, Context* context) {
  std::int32_t last = 0;
  throw_if_failed(roundel_join(node.process_set, read_number(context, 0), &last));
  write_number(context, 0, last);
}

void compute_ready(void* kernel, Context* context) {
  run_guarded(context, [&] { hand_over_gradients(*static_cast<const Node*>(kernel), context); });
}

void compute_guard_part(void* /*kernel*/, Context* context) {
  run_guarded(context, [&] {
    std::int64_t steps = 0;
    const auto number = static_cast<std::int64_t>(read_number(context, 0));
    throw_if_failed(roundel_guard_steps(guard_numbered(number), &steps));
    write_number(context, 0, static_cast<std::int32_t>(steps % ROUNDEL_GUARD_PERIOD));
  });
}

void compute_rank_info(void* kernel, Context* context) {
  run_guarded(context, [&] {
    int index = 0;
    for (const std::int32_t value : rank_info(static_cast<const Node*>(kernel)->process_set)) {
      write_number(context, index++, value);
    }
  });
}

using Specifications = std::vector<std::string>;

Owned<Shape> input_shape(ShapeContext* context, int index) {
  Owned<Shape> shape(api().new_shape());
  checked(api().input_shape, context, index, shape.get());
  return shape;
}

Owned<Shape> any_vector(ShapeContext* context) {
  return Owned<Shape>(api().vector_shape(context, static_cast<std::size_t>(-1)));
}

Owned<Shape> with_any_rows(ShapeContext* context, const Owned<Shape>& shape) {
  const Owned<Shape> row(api().new_shape());
  checked(api().subshape, context, shape.get(), 1, std::numeric_limits<std::int64_t>::max(),
          row.get());
  Owned<Shape> result(api().new_shape());
  checked(api().concatenate_shapes, context, any_vector(context).get(), row.get(), result.get());
  return result;
}

template <roundel_collective kCollective>
void infer_shapes(ShapeContext* context, Status* status) try {
  if (kCollective == ROUNDEL_SEND) return;
  constexpr int kFirst = first_tensor_input(kCollective);
  for (int index = kFirst; index < api().count_input_shapes(context); ++index) {
    Owned<Shape> shape = input_shape(context, index);
    if (kCollective != ROUNDEL_ALLREDUCE && kCollective != ROUNDEL_BROADCAST &&
        kCollective != ROUNDEL_RECV) {
      shape = with_any_rows(context, shape);
    }
    checked(api().set_output_shape, context, index - kFirst, shape.get());
  }
  if (kCollective == ROUNDEL_ALLTOALL) {
    checked(api().set_output_shape, context, 1, any_vector(context).get());
  }
} catch (...) {
  const OpError error = OpError::current();
  api().set_status(status, error.code(), error.what());
}

/// Gives each output the shape of an input, from `kFirst` on. The C API does not tell the number of
/// outputs, but refuses to set one beyond the last.
template <int kFirst>
void infer_same_shapes(ShapeContext* context, Status* /*status*/) {
  const Owned<Status> status(api().new_status());
  const Owned<Shape> shape(api().new_shape());
  for (int index = kFirst; index < api().count_input_shapes(context); ++index) {
    api().input_shape(context, index, shape.get(), status.get());
    api().set_output_shape(context, index - kFirst, shape.get(), status.get());
  }
}

template <int kOutputs>
void infer_scalars(ShapeContext* context, Status* status) {
  const Owned<Shape> scalar(api().scalar_shape(context));
  for (int index = 0; index < kOutputs; ++index) {
    api().set_output_shape(context, index, scalar.get(), status);
  }
}

struct Signature {
  Specifications inputs;
  Specifications outputs;
  Specifications attributes;
};

void define(const char* name, const Signature& signature, ShapeFunction* shapes,
            KernelBuilder* kernel) {
  OpBuilder* const op = api().new_op(name);
  for (const std::string& each : signature.inputs) api().add_input(op, each.c_str());
  for (const std::string& each : signature.outputs) api().add_output(op, each.c_str());
  for (const std::string& each : signature.attributes) api().add_attribute(op, each.c_str());
  api().add_attribute(op, "process_set: int");
  // TensorFlow may fold, deduplicate or prune a stateless op, and perhaps on only some ranks.
  api().set_stateful(op, true);
  api().set_shape_function(op, shapes);
  checked(api().register_op, op);
  checked(api().register_kernel, name, kernel);
}

/// The key, timeout and factors are inputs rather than attributes, because eager mode caches a
/// kernel for each combination of attributes, and because attributes cannot be float64.
Signature with_call_arguments(Signature signature) {
  signature.inputs.insert(signature.inputs.begin(), {"key: string", "timeout: double"});
  signature.attributes.insert(signature.attributes.end(),
                              {"blocking: bool", "named_after_node: bool"});
  return signature;
}

template <roundel_collective kCollective>
void define_collective(const char* name, Signature signature) {
  define(name, with_call_arguments(std::move(signature)), infer_shapes<kCollective>,
         api().new_async_kernel(name, kDevice, create<read_collective<kCollective>>,
                                compute_collective, destroy));
}

void define_reducer(const std::string& types) {
  const auto define_op = [](const char* name, Signature signature, ShapeFunction* shapes,
                            KernelBuilder* kernel) {
    define(name, with_call_arguments(std::move(signature)), shapes, kernel);
  };
  const std::string gradients = "T: list(" + types + ") >= 0";
  constexpr auto kCreate = create<read_collective<ROUNDEL_BARRIER>>;
  define_op("RoundelReady",
            {.inputs = {"factors: double", "round: double", "layout: string", "gradients: T"},
             .outputs = {"outputs: T"},
             .attributes = {gradients, "reduce_op: int", "compression: int"}},
            infer_same_shapes<kFirstReadyGradient>,
            api().new_kernel("RoundelReady", kDevice, create<read_ready>, compute_ready, destroy));
  // Only eager mode runs this op, so nothing needs its shape.
  define_op("RoundelAgree", {.inputs = {"round: double"}, .outputs = {"wanted: int32"}},
            infer_scalars<0>,
            api().new_async_kernel("RoundelAgree", kDevice, kCreate,
                                   compute_waiting<agree_on_gradients>, destroy));
  define_op(
      "RoundelFinish",
      {.inputs = {"round: double", "guard: double", "is_loss_scaled: double", "layout: string",
                  "learning_rates: double", "gradients: T", "parameters: P"},
       .outputs = {"outputs: T"},
       .attributes = {gradients, "P: list(" + types + ") >= 0"}},
      infer_same_shapes<kFirstFinishedGradient>,
      api().new_async_kernel("RoundelFinish", kDevice, kCreate, compute_waiting<finish_gradients>,
                             destroy));
}

void define_all() {
  const std::string types =
      "{bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, half, bfloat16, float, "
      "double, complex64, complex128}";
  const std::string group = "T: list(" + types + ")";
  const Signature reduction{
      {"factors: double", "tensors: T"}, {"outputs: T"}, {group, "reduce_op: int"}};

  define_collective<ROUNDEL_ALLREDUCE>("RoundelAllreduce", reduction);
  define_collective<ROUNDEL_REDUCESCATTER>("RoundelReducescatter", reduction);
  define_collective<ROUNDEL_ALLGATHER>("RoundelAllgather",
                                       {{"tensors: T"}, {"outputs: T"}, {group}});
  define_collective<ROUNDEL_BROADCAST>("RoundelBroadcast",
                                       {{"tensors: T"}, {"outputs: T"}, {group, "root_rank: int"}});
  define_collective<ROUNDEL_ALLTOALL>(
      "RoundelAlltoall",
      {{"splits: int64", "tensor: T"}, {"output: T", "received_splits: int64"}, {"T: " + types}});
  define_collective<ROUNDEL_SEND>("RoundelSend", {{"tensor: T"}, {}, {"T: " + types, "peer: int"}});
  define_collective<ROUNDEL_RECV>("RoundelRecv",
                                  {{"like: T"}, {"output: T"}, {"T: " + types, "peer: int"}});
  define_collective<ROUNDEL_BARRIER>("RoundelBarrier", {});
  define("RoundelJoin", {{"timeout: double"}, {"last: int32"}, {"blocking: bool"}},
         infer_scalars<1>,
         api().new_async_kernel("RoundelJoin", kDevice, create<read_join>, compute_waiting<join>,
                                destroy));
  define_reducer(types);
  define("RoundelGuardPart", {.inputs = {"guard: double"}, .outputs = {"part: int32"}},
         infer_scalars<1>,
         api().new_kernel("RoundelGuardPart", kDevice, create<read_process_set>, compute_guard_part,
                          destroy));
  define("RoundelPlace",
         {.outputs = {"rank: int32", "local_rank: int32", "local_size: int32", "size: int32",
                      "included: int32"}},
         infer_scalars<5>,
         api().new_kernel("RoundelPlace", kDevice, create<read_process_set>, compute_rank_info,
                          destroy));
}

/// Registration runs in a static initializer, because `tf.load_op_library` wraps only the ops that
/// are registered while the library loads.
const std::string registration_error = []() -> std::string {
  try {
    define_all();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}();

}  // namespace
}  // namespace roundel::tf

/// Raises this thread's saved exception, if any. Python calls it, with the GIL, after an op has
/// failed with CancelledError.
extern "C" ROUNDEL_API void roundel_tensorflow_raise_interrupt() {
  roundel::restore_exception(std::exchange(roundel::tf::saved_interrupt, nullptr));
}

/// Returns why the ops could not be registered, or an empty string.
extern "C" ROUNDEL_API const char* roundel_tensorflow_problem() {
  return roundel::tf::registration_error.c_str();
}
