#include <algorithm>
#include <new>
#include <optional>
#include <utility>

#include "bindings/python/native/framework.h"
#include "bindings/python/native/functions.h"

namespace roundel::python {
namespace {

/// The arguments of `run` and `submit`.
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

void* allocate(void* context, std::size_t index, const roundel_tensor* output) noexcept try {
  Block& block = static_cast<Flight*>(context)->blocks[index];
  block = Block(*output);
  return block.data();
} catch (const std::bad_alloc&) {
  return nullptr;
}

/// Only the framework can hand out memory that it will know how to reuse, and it needs the GIL.
void* allocate_on_gpu(void* context, std::size_t index, const roundel_tensor* output) noexcept {
  if (Py_IsInitialized() == 0) return nullptr;
  const PyGILState_STATE state = PyGILState_Ensure();
  Flight& flight = *static_cast<Flight*>(context);
  void* memory = nullptr;
  // This may be a waiting thread, on which a signal handler has raised.
  SavedException pending = SavedException::take();
  try {
    const Framework& framework = Framework::from_python(flight.framework.get());
    flight.made[index] = framework.empty_on(flight.stream, *output);
    Tensors described;
    framework.describe(flight.made[index].get(), /*to_be_overwritten=*/true, described);
    memory = described.finish().front().data;
  } catch (...) {
    if (PyErr_Occurred() == nullptr) PyErr_NoMemory();
    flight.failure = SavedException::take();
  }
  pending.restore();
  PyGILState_Release(state);
  return memory;
}

/// A `roundel_request` with all that it points to, other than what its `Flight` holds.
class Request {
 public:
  Request(Arguments arguments, Flight& flight) {
    request_.collective = to_int32(arguments[kCollective], "the collective");
    request_.name = to_text(arguments[kName], "name");
    request_.process_set = to_int32(arguments[kProcessSet], "a process set's id");
    flight.framework = share(arguments[kFramework]);
    PyObject* const inputs = arguments[kInputs];
    request_.count = static_cast<std::size_t>(length(inputs));

    PyObject* const details = arguments[kDetails];
    switch (request_.collective) {
      case ROUNDEL_ALLREDUCE:
      case ROUNDEL_REDUCESCATTER:
        request_.op = to_int32(item(details, 0), "op");
        request_.prescale = to_double(item(details, 1), "prescale_factor");
        request_.postscale = to_double(item(details, 2), "postscale_factor");
        read_tensors(inputs, arguments[kOutputs], flight);
        break;
      case ROUNDEL_BROADCAST:
        request_.root = to_int32(details, "root_rank");
        read_tensors(inputs, arguments[kOutputs], flight);
        break;
      case ROUNDEL_SEND:
        request_.root = to_int32(details, "dst");
        read_tensors(inputs, nullptr, flight);
        break;
      case ROUNDEL_RECV:
        request_.root = to_int32(details, "src");
        read_tensors(inputs, arguments[kOutputs], flight);
        break;
      case ROUNDEL_ALLTOALL: read_splits(details, flight); [[fallthrough]];
      default:
        read_tensors(inputs, nullptr, flight);
        flight.gpu ? flight.made.resize(request_.count) : flight.blocks.resize(request_.count);
        request_.allocate = flight.gpu ? &allocate_on_gpu : &allocate;
        request_.context = &flight;
        break;
    }
  }

  /// The flight has moved here.
  void follow(Flight& flight) { request_.context = &flight; }
  [[nodiscard]] const roundel_request* get() const { return &request_; }

 private:
  /// `outputs` is None for in place, and null if there are none or the runtime is to make them.
  void read_tensors(PyObject* inputs, PyObject* outputs, Flight& flight) {
    const Framework& framework = Framework::from_python(flight.framework.get());
    const auto add_all = [&](PyObject* tuple, bool to_be_overwritten) {
      for (Py_ssize_t i = 0, count = length(tuple); i < count; ++i) {
        flight.tensors.push_back(share(item(tuple, i)));
        framework.describe(flight.tensors.back().get(), to_be_overwritten, tensors_);
        flight.memory.push_back(framework.memory_of(flight.tensors.back().get()));
      }
    };
    flight.in_place = outputs == Py_None;
    add_all(inputs, flight.in_place);
    if (outputs != nullptr && !flight.in_place) add_all(outputs, true);
    const auto all = tensors_.finish();
    request_.inputs = all.data();
    if (all.size() == 2 * request_.count) request_.outputs = all.data() + request_.count;

    flight.gpu = tensors_.gpu();
    if (!flight.gpu) return;
    flight.stream = framework.current_stream(*flight.gpu);
    request_.device = ROUNDEL_CUDA;
    request_.device_index = *flight.gpu;
    request_.stream = flight.stream.handle;
  }

  void read_splits(PyObject* splits, Flight& flight) {
    std::size_t members = 0;
    check(roundel_process_set_ranks(request_.process_set, nullptr, 0, &members));
    flight.received_splits.resize(members);
    request_.received_splits = flight.received_splits.data();
    if (splits == Py_None) return;
    splits_.reserve(members);  // So that even an empty list is not null.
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

/// The tuple of an operation's outputs, once it is done.
Ref take_outputs(Module& module, Flight& flight) {
  const Framework& framework = Framework::from_python(flight.framework.get());
  const std::size_t made = flight.blocks.size() + flight.made.size();
  if (made == 0) {
    const std::size_t first = flight.in_place ? 0 : flight.tensors.size() / 2;
    Ref outputs = make_tuple(flight.tensors.size() - first,
                             [&](std::size_t i) { return std::move(flight.tensors[first + i]); });
    if (flight.in_place) framework.note_overwritten(outputs.get());
    return outputs;
  }
  return make_tuple(made + (flight.received_splits.empty() ? 0 : 1), [&](std::size_t i) {
    if (i == made) return framework.tensor_from(flight.received_splits);
    if (flight.gpu) return std::move(flight.made[i]);
    return framework.tensor_from(std::move(flight.blocks[i]), module.buffer_type.get());
  });
}

roundel_handle to_handle(PyObject* object) {
  return static_cast<roundel_handle>(to_int64(object, "handle"));
}

/// What the framework has raised says more than that there was no memory.
void check_outcome(roundel_status status, Flight* flight) {
  if (flight != nullptr && PyErr_Occurred() == nullptr) flight->failure.restore();
  check(status);
}

/// An empty flight, at the address that it will have in the table.
PendingOps::node_type new_flight(Module& module) {
  if (module.spare_flights.empty()) {
    PendingOps maker;
    return maker.extract(maker.try_emplace(0).first);
  }
  PendingOps::node_type node = std::move(module.spare_flights.back());
  module.spare_flights.pop_back();
  return node;
}

void recycle(Module& module, PendingOps::node_type node) {
  constexpr std::size_t kMostSpare = 4096;
  node.mapped() = {};
  if (module.spare_flights.size() < kMostSpare) module.spare_flights.push_back(std::move(node));
}

roundel_handle start(Module& module, const Request& request, PendingOps::node_type flight) {
  roundel_handle handle = 0;
  check(roundel_submit(request.get(), &handle));
  flight.key() = handle;
  module.pending_ops.insert(std::move(flight));
  module.last_submitted = handle;
  return handle;
}

/// The stream that is to wait in the caller's place. A timeout is for the host to watch.
std::optional<Framework::Stream> stream_to_wait(Module& module, roundel_handle handle,
                                                double timeout) {
  const auto found = module.pending_ops.find(handle);
  if (found == module.pending_ops.end() || timeout != ROUNDEL_NO_TIMEOUT) return std::nullopt;
  const std::optional<std::int32_t> gpu = found->second.gpu;
  if (!gpu) return std::nullopt;
  const Ref framework = share(found->second.framework.get());
  return Framework::from_python(framework.get()).current_stream(*gpu);
}

/// A framework reuses memory in the order of its streams. So once they wait for the operation, its
/// tensors can be let go of.
Ref finish(Module& module, roundel_handle handle, double timeout) {
  const std::optional<Framework::Stream> stream = stream_to_wait(module, handle, timeout);
  if (std::ranges::count(module.awaited, handle) != 0) {
    PyErr_SetString(PyExc_ValueError, "another thread is already waiting for this handle");
    throw PythonError();
  }
  auto node = module.pending_ops.extract(handle);
  // For a handle from before a shutdown, the runtime has the right error.
  if (node.empty() && (handle == 0 || handle > module.last_stale)) return share(Py_None);
  module.awaited.push_back(handle);
  const roundel_status status = without_gil([&] {
    return stream ? roundel_wait_on_stream(handle, stream->handle, timeout)
                  : roundel_wait(handle, timeout);
  });
  std::erase(module.awaited, handle);
  try {
    check_outcome(status, node.empty() ? nullptr : &node.mapped());
  } catch (const PythonError&) {
    // If it was the wait that was refused, the operation is still using its tensors.
    int done = 0;
    if (roundel_poll(handle, &done) == ROUNDEL_OK) module.pending_ops.insert(std::move(node));
    throw;
  }
  if (node.empty()) return share(Py_None);
  Ref outputs = take_outputs(module, node.mapped());
  const Ref present = std::move(node.mapped().present);
  recycle(module, std::move(node));
  if (!present) return outputs;
  if (present.get() == Py_None) return share(item(outputs.get(), 0));
  return own(PyObject_CallFunctionObjArgs(present.get(), outputs.get(), nullptr));
}

}  // namespace

Ref framework(Module& /*module*/, Arguments arguments) {
  return Framework::into_python(std::make_unique<Framework>(arguments[0]));
}

Ref address(Module& /*module*/, Arguments arguments) {
  Py_buffer view;
  // Without a format, which NumPy cannot give for bfloat16.
  if (PyObject_GetBuffer(arguments[0], &view, PyBUF_STRIDES) != 0) throw PythonError();
  void* const data = view.buf;
  PyBuffer_Release(&view);
  return own(PyLong_FromVoidPtr(data));
}

Ref run(Module& module, Arguments arguments) {
  Flight flight;
  Request request(arguments, flight);
  const double timeout = to_timeout(arguments[kLast]);
  if (flight.gpu) {
    PendingOps::node_type lasting = new_flight(module);
    request.follow(lasting.mapped() = std::move(flight));
    return finish(module, start(module, request, std::move(lasting)), timeout);
  }
  check(without_gil([&] { return roundel_run(request.get(), timeout); }));
  return take_outputs(module, flight);
}

Ref submit(Module& module, Arguments arguments) {
  PendingOps::node_type flight = new_flight(module);
  flight.mapped().present = share(arguments[kLast]);
  const Request request(arguments, flight.mapped());
  return own(PyLong_FromUnsignedLongLong(start(module, request, std::move(flight))));
}

Ref wait(Module& module, Arguments arguments) {
  const roundel_handle handle = to_handle(arguments[0]);
  return finish(module, handle, to_timeout(arguments[1]));
}

Ref poll(Module& /*module*/, Arguments arguments) {
  int done = 0;
  check(roundel_poll(to_handle(arguments[0]), &done));
  return own(PyBool_FromLong(done));
}

}  // namespace roundel::python
