// The ops' signatures and shapes, which are registered when TensorFlow loads this library.

#include <limits>
#include <vector>

#include "bindings/tensorflow/kernels.h"

namespace roundel::tf {
namespace {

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
template <roundel_collective kCollective>
void define_collective(const char* name, Signature signature) {
  signature.inputs.insert(signature.inputs.begin(), {"key: string", "timeout: double"});
  signature.attributes.insert(signature.attributes.end(),
                              {"blocking: bool", "named_after_node: bool"});
  define(name, signature, infer_shapes<kCollective>, collective_kernel(name, kCollective));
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
         infer_scalars<1>, join_kernel("RoundelJoin"));
  define("RoundelPlace",
         {.outputs = {"rank: int32", "local_rank: int32", "local_size: int32", "size: int32",
                      "included: int32"}},
         infer_scalars<5>, rank_info_kernel("RoundelPlace"));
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

/// Returns why the ops could not be registered, or an empty string.
extern "C" ROUNDEL_API const char* roundel_tensorflow_problem() {
  return roundel::tf::registration_error.c_str();
}
