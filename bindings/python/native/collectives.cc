#include <algorithm>
#include <optional>
#include <utility>

#include "bindings/common/interrupt.h"
#include "bindings/python/native/framework.h"
#include "bindings/python/native/functions.h"
#include "bindings/python/native/later_abi.h"

namespace roundel::python {
namespace {

/// The positions of the arguments of `run` and `submit`, which differ only in the last one.
enum Argument : std::uint8_t {
  kFramework,
  kCollective,
  kName,
  kProcessSet,
  kInputs,
  kOutputs,
  kDetails,
  kLast,
};

void* allocate_on_host(PendingOp& op, std::size_t index, const roundel_tensor& output) {
  op.blocks[index] = Block(output);
  return op.blocks[index].data();
}

/// GPU outputs must come from the framework's caching allocator, so this needs the GIL.
void* allocate_on_gpu(PendingOp& op, std::size_t index, const roundel_tensor& output) noexcept {
  if (Py_IsInitialized() == 0) return nullptr;
  const GilLock gil;
  // The runtime may call this on a waiting thread that has a signal handler's exception set.
  PyObject* const interrupt = take_exception();
  void* memory = nullptr;
  try {
    const Framework& framework = Framework::from_python(op.framework.get());
    op.gpu_outputs[index] = framework.empty_on(op.stream, output);
    Tensors described;
    framework.describe(op.gpu_outputs[index].get(), /*to_be_overwritten=*/true, described);
    memory = described.finish().front().data;
  } catch (...) {
    if (PyErr_Occurred() == nullptr) PyErr_NoMemory();
    op.allocation_error.reset(take_exception());
  }
  restore_exception(interrupt);
  return memory;
}

/// Tensors that have a part for each member may be given as one inner tuple of all parts. Returns
/// that, or null.
PyObject* parts_in(PyObject* tensors) {
  PyObject* const first = length(tensors) == 1 ? item(tensors, 0) : nullptr;
  return first != nullptr && Py_TYPE(first) == &PyTuple_Type ? first : nullptr;
}

/// Builds a `roundel_request` from Python's arguments. It owns the data that the runtime copies at
/// submission, and puts whatever must live longer in the `PendingOp`.
class Request {
 public:
  Request(Arguments arguments, PendingOp& op) {
    request_.collective = to_int32(arguments[kCollective], "the collective");
    request_.name = to_text(arguments[kName], "name");
    request_.process_set = to_int32(arguments[kProcessSet], "a process set's id");
    op.framework = share(arguments[kFramework]);
    PyObject* const inputs = arguments[kInputs];

    PyObject* const details = arguments[kDetails];
    switch (request_.collective) {
      case ROUNDEL_ALLREDUCE:
      case ROUNDEL_REDUCESCATTER:
      case ROUNDEL_REDUCE:
        request_.op = to_int32(item(details, 0), "op");
        request_.prescale = to_double(item(details, 1), "prescale_factor");
        request_.postscale = to_double(item(details, 2), "postscale_factor");
        if (request_.collective == ROUNDEL_REDUCE)
          request_.root = to_int32(item(details, 3), "dst");
        read_tensors(inputs, arguments[kOutputs], op);
        break;
      case ROUNDEL_BROADCAST:
      case ROUNDEL_GATHER:
      case ROUNDEL_SCATTER:
        request_.root = to_int32(details, "root_rank");
        read_tensors(inputs, arguments[kOutputs], op);
        break;
      case ROUNDEL_SEND:
        request_.root = to_int32(details, "dst");
        read_tensors(inputs, nullptr, op);
        break;
      case ROUNDEL_RECV:
        if (details == Py_Ellipsis) {
          op.source = std::make_unique<std::int32_t>();
          request_.source = op.source.get();
        } else {
          request_.root = to_int32(details, "src");
        }
        read_tensors(inputs, arguments[kOutputs], op);
        break;
      case ROUNDEL_ALLTOALL: read_splits(details, op); [[fallthrough]];
      default:
        if (arguments[kOutputs] != Py_None) {
          read_tensors(inputs, arguments[kOutputs], op);
          break;
        }
        read_tensors(inputs, nullptr, op);
        if (op.gpu) {
          op.gpu_outputs.resize(request_.count);
          request_.allocation_stream =
              Framework::from_python(op.framework.get()).allocation_stream(*op.gpu);
          set_allocator<&allocate_on_gpu>(request_, op);
        } else {
          op.blocks.resize(request_.count);
          set_allocator<&allocate_on_host>(request_, op);
        }
        break;
    }
  }

  /// Call this after moving the `PendingOp` to a new address.
  void set_context(PendingOp& op) { request_.context = &op; }
  [[nodiscard]] const roundel_request* get() const { return &request_; }

 private:
  /// `outputs` is None for in place, and null if the caller provides no outputs.
  void read_tensors(PyObject* inputs, PyObject* outputs, PendingOp& op) {
    const Framework& framework = Framework::from_python(op.framework.get());
    const auto add_all = [&](PyObject* tuple, bool to_be_overwritten) {
      for (Py_ssize_t i = 0, count = length(tuple); i < count; ++i) {
        op.tensors.push_back(share(item(tuple, i)));
        framework.describe(op.tensors.back().get(), to_be_overwritten, tensors_);
        op.memory.push_back(framework.memory_of(op.tensors.back().get()));
      }
    };
    op.in_place = outputs == Py_None;
    PyObject* const input_parts = parts_in(inputs);
    add_all(input_parts != nullptr ? input_parts : inputs, op.in_place);
    op.input_count = op.tensors.size();
    const bool has_outputs = outputs != nullptr && !op.in_place;
    PyObject* const output_parts = has_outputs ? parts_in(outputs) : nullptr;
    if (has_outputs) add_all(output_parts != nullptr ? output_parts : outputs, true);

    const auto all = tensors_.finish();
    const auto given = all.subspan(op.input_count);
    request_.count =
        request_.collective == ROUNDEL_SCATTER ? 1 : static_cast<std::size_t>(length(inputs));
    (input_parts != nullptr ? request_.input_parts : request_.inputs) =
        op.input_count != 0 ? all.data() : nullptr;
    request_.input_part_count = op.input_count;
    request_.output_part_count = given.size();
    if (output_parts != nullptr) {
      request_.output_parts = given.data();
    } else if (given.size() == request_.count && has_outputs) {
      request_.outputs = given.data();
    } else if (!given.empty()) {
      PyErr_SetString(PyExc_ValueError, "there must be one output for each input");
      throw PythonError();
    }

    op.gpu = tensors_.gpu();
    if (!op.gpu) return;
    op.stream = framework.current_stream(*op.gpu);
    request_.device = ROUNDEL_CUDA;
    request_.device_index = *op.gpu;
    request_.stream = op.stream.handle;
  }

  void read_splits(PyObject* splits, PendingOp& op) {
    const std::size_t members = process_set_size(request_.process_set);
    op.received_splits.resize(members);
    request_.received_splits = op.received_splits.data();
    if (splits == Py_None) return;
    splits_.reserve(members);  // An empty list must not become null, which means equal parts.
    for (Py_ssize_t i = 0; i < length(splits); ++i) {
      splits_.push_back(to_int64(item(splits, i), "each entry of splits"));
    }
    request_.splits = splits_.data();
    request_.split_count = splits_.size();
  }

  roundel_request request_ = ROUNDEL_REQUEST_INIT;
  Tensors tensors_;
  std::vector<std::int64_t> splits_;
};

/// Returns the tuple of a finished operation's outputs.
Ref take_outputs(Module& module, PendingOp& op) {
  const Framework& framework = Framework::from_python(op.framework.get());
  if (op.source) return integer_tuple(std::span<const std::int32_t>(op.source.get(), 1));
  const std::size_t allocated = op.blocks.size() + op.gpu_outputs.size();
  if (allocated == 0) {
    const std::size_t first =
        op.in_place || op.tensors.size() == op.input_count ? 0 : op.input_count;
    Ref outputs = make_tuple(op.tensors.size() - first,
                             [&](std::size_t i) { return std::move(op.tensors[first + i]); });
    if (op.in_place) framework.mark_overwritten(outputs.get());
    return outputs;
  }
  return make_tuple(allocated + (op.received_splits.empty() ? 0 : 1), [&](std::size_t i) {
    if (i == allocated) return framework.tensor_from(op.received_splits);
    if (op.gpu) return std::move(op.gpu_outputs[i]);
    return framework.tensor_from(std::move(op.blocks[i]), module.buffer_type.get());
  });
}

roundel_handle to_handle(PyObject* object) {
  return static_cast<roundel_handle>(to_int64(object, "handle"));
}

/// Like `check`, but prefers the framework's allocation error to the runtime's generic one.
void check_operation(roundel_status status, PendingOp* op) {
  if (op != nullptr && PyErr_Occurred() == nullptr) {
    restore_exception(op->allocation_error.release());
  }
  check(status);
}

/// Returns an empty `PendingOp` in a map node, so that inserting it does not change its address.
PendingOps::node_type new_node(Module& module) {
  if (module.free_nodes.empty()) {
    PendingOps scratch;
    return scratch.extract(scratch.try_emplace(0).first);
  }
  PendingOps::node_type node = std::move(module.free_nodes.back());
  module.free_nodes.pop_back();
  return node;
}

void recycle(Module& module, PendingOps::node_type node) {
  constexpr std::size_t kMaxFreeNodes = 4096;
  node.mapped() = {};
  if (module.free_nodes.size() < kMaxFreeNodes) module.free_nodes.push_back(std::move(node));
}

roundel_handle start(Module& module, const Request& request, PendingOps::node_type node) {
  roundel_handle handle = 0;
  const auto submit = [&] { return roundel_submit(request.get(), &handle); };
  // Only on a group may that wait for an earlier operation.
  check(request.get()->process_set >= ROUNDEL_FIRST_GROUP ? without_gil(submit) : submit());
  node.key() = handle;
  module.pending_ops.insert(std::move(node));
  module.last_submitted = handle;
  return handle;
}

/// Who waits for an operation on a GPU. With the stream, a timeout covers only the negotiation.
enum class Waiter : std::uint8_t { thread, stream };

Waiter waiter_for(double timeout) {
  return timeout == ROUNDEL_NO_TIMEOUT ? Waiter::stream : Waiter::thread;
}

/// Returns the CUDA stream that waits instead of the calling thread, if any.
std::optional<Framework::Stream> stream_to_wait(Module& module, roundel_handle handle,
                                                Waiter waiter) {
  const auto found = module.pending_ops.find(handle);
  if (found == module.pending_ops.end() || waiter == Waiter::thread) return std::nullopt;
  const std::optional<std::int32_t> gpu = found->second.gpu;
  if (!gpu) return std::nullopt;
  const Ref framework = share(found->second.framework.get());
  return Framework::from_python(framework.get()).current_stream(*gpu);
}

/// Waits for an operation and returns its result. GPU tensors can be released as soon as the
/// streams wait for the operation, because frameworks reuse memory in stream order.
Ref finish(Module& module, roundel_handle handle, double timeout, Waiter waiter) {
  const std::optional<Framework::Stream> stream = stream_to_wait(module, handle, waiter);
  if (std::ranges::count(module.awaited, handle) != 0) {
    PyErr_SetString(PyExc_ValueError, "another thread is already waiting for this handle");
    throw PythonError();
  }
  auto node = module.pending_ops.extract(handle);
  // An unknown handle gives None, but one from before a shutdown gets the runtime's error.
  if (node.empty() && (handle == 0 || handle > module.last_stale)) return share(Py_None);
  module.awaited.push_back(handle);
  const roundel_status status = without_gil([&] {
    return stream ? roundel_wait_on_stream(handle, stream->handle, timeout)
                  : roundel_wait(handle, timeout);
  });
  std::erase(module.awaited, handle);
  try {
    check_operation(status, node.empty() ? nullptr : &node.mapped());
  } catch (...) {
    // If the runtime rejected the wait itself, the operation is still using its tensors.
    int done = 0;
    if (roundel_poll(handle, &done) == ROUNDEL_OK) module.pending_ops.insert(std::move(node));
    throw;
  }
  if (node.empty()) return share(Py_None);
  Ref outputs = take_outputs(module, node.mapped());
  const Ref make_result = std::move(node.mapped().make_result);
  recycle(module, std::move(node));
  if (!make_result) return outputs;
  if (make_result.get() == Py_None) return share(item(outputs.get(), 0));
  return own(PyObject_CallFunctionObjArgs(make_result.get(), outputs.get(), nullptr));
}

}  // namespace

Ref framework(Module& /*module*/, Arguments arguments) {
  return Framework::into_python(std::make_unique<Framework>(arguments[0]));
}

Ref address(Module& /*module*/, Arguments arguments) {
  later_abi::BufferView view{};
  // Without a format, which NumPy cannot give for bfloat16.
  if (later_abi::get_buffer(arguments[0], &view, later_abi::kBufferWithStrides) != 0) {
    throw PythonError();
  }
  void* const data = view.data;
  later_abi::release_buffer(&view);
  return own(PyLong_FromVoidPtr(data));
}

Ref run(Module& module, Arguments arguments) {
  PendingOp op;
  Request request(arguments, op);
  const double timeout = to_timeout(arguments[kLast]);
  if (op.gpu) {
    PendingOps::node_type node = new_node(module);
    request.set_context(node.mapped() = std::move(op));
    return finish(module, start(module, request, std::move(node)), timeout, waiter_for(timeout));
  }
  check(without_gil([&] { return roundel_run(request.get(), timeout); }));
  return take_outputs(module, op);
}

Ref submit(Module& module, Arguments arguments) {
  PendingOps::node_type node = new_node(module);
  node.mapped().make_result = share(arguments[kLast]);
  const Request request(arguments, node.mapped());
  return own(PyLong_FromUnsignedLongLong(start(module, request, std::move(node))));
}

Ref wait(Module& module, Arguments arguments) {
  const roundel_handle handle = to_handle(arguments[0]);
  const double timeout = to_timeout(arguments[1]);
  return finish(module, handle, timeout, waiter_for(timeout));
}

Ref wait_on_stream(Module& module, Arguments arguments) {
  return finish(module, to_handle(arguments[0]), to_timeout(arguments[1]), Waiter::stream);
}

Ref poll(Module& /*module*/, Arguments arguments) {
  int done = 0;
  check(roundel_poll(to_handle(arguments[0]), &done));
  return own(PyBool_FromLong(done));
}

}  // namespace roundel::python
