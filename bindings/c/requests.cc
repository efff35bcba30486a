#include "bindings/c/requests.h"

#include <algorithm>

#include "bindings/c/arguments.h"
#include "bindings/c/request_tensors.h"
#include "runtime/checks.h"

namespace roundel {
namespace {

Kind to_kind(roundel_collective collective) {
  switch (collective) {
    case ROUNDEL_ALLREDUCE: return Kind::allreduce;
    case ROUNDEL_ALLGATHER: return Kind::allgather;
    case ROUNDEL_BROADCAST: return Kind::broadcast;
    case ROUNDEL_ALLTOALL: return Kind::alltoall;
    case ROUNDEL_REDUCESCATTER: return Kind::reducescatter;
    case ROUNDEL_REDUCE: return Kind::reduce;
    case ROUNDEL_GATHER: return Kind::gather;
    case ROUNDEL_SCATTER: return Kind::scatter;
    case ROUNDEL_BARRIER: return Kind::barrier;
    case ROUNDEL_SEND:
    case ROUNDEL_RECV: return Kind::send_recv;
    default: throw invalid_argument("collective ", collective, " is unknown");
  }
}

void read_device(const roundel_request& request, Descriptor& descriptor, Work& work) {
  const bool has_tensors = moves_data(descriptor.kind);
  if (to_device(request.device, has_tensors ? request.device_index : 0) == Device::cpu ||
      !has_tensors)
    return;
  // 2 is cudaStreamPerThread, which would mean a different stream on the library's threads.
  void* const allocation_stream =
      request.allocation_stream != nullptr ? request.allocation_stream : request.stream;
  if (reinterpret_cast<std::uintptr_t>(allocation_stream) == 2 &&
      has_uneven_rows(descriptor.kind)) {
    throw invalid_argument("its stream cannot be the per-thread default stream; create one");
  }
  descriptor.device = Device::cuda;
  work.gpu = {.ordinal = request.device_index,
              .stream = request.stream,
              .allocation_stream = allocation_stream};
}

/// Copies only the fields that this collective uses, so that the others cannot cause a mismatch.
void read_parameters(const roundel_request& request, Rank rank, Descriptor& descriptor) {
  if (reduces(descriptor.kind)) {
    descriptor.reduction = to_reduction(request.op, request.prescale, request.postscale);
  }
  if (has_root(descriptor.kind)) {
    descriptor.root = request.root;
  } else if (request.collective == ROUNDEL_RECV && request.source != nullptr) {
    descriptor.root = rank;
    descriptor.members = {rank};
  } else if (descriptor.kind == Kind::send_recv) {
    descriptor.root = request.collective == ROUNDEL_SEND ? rank : request.root;
    descriptor.members = {std::min(rank, request.root), std::max(rank, request.root)};
  } else if (descriptor.kind == Kind::alltoall && request.splits != nullptr) {
    descriptor.splits.assign(request.splits, request.splits + request.split_count);
  }
}

void read_request(const roundel_request& request, Engine& engine, Descriptor& descriptor,
                  Task& task) {
  task.set = engine.find_set(request.process_set);
  descriptor.set = task.set->id;
  if (descriptor.is_plan && !can_be_plan(descriptor.kind)) throw not_a_plan();
  const Rank rank = engine.placement().rank;
  read_parameters(request, rank, descriptor);
  read_device(request, descriptor, task.work);
  const RequestTensors tensors(request, *task.set, rank, task.work);
  tensors.read_inputs(descriptor);
  const bool has_splits = request.splits != nullptr || request.input_parts != nullptr;
  check_operation(descriptor, *task.set, rank, /*equal_splits=*/!has_splits);
  if (descriptor.is_plan) {
    if (request.on_done != nullptr) throw invalid_argument("a plan cannot call on_done");
    if (descriptor.kind == Kind::allgather && request.allocate != nullptr) throw not_a_plan();
    return;
  }
  tensors.read_outputs(descriptor);
  const bool is_source =
      descriptor.kind == Kind::broadcast && descriptor.root == rank && request.outputs == nullptr;
  task.only_reads = is_source || request.collective == ROUNDEL_SEND;
  if (descriptor.is_from_any_rank()) {
    task.work.source = request.source;
  } else if (descriptor.kind == Kind::send_recv) {
    task.set = subset_of(*task.set, descriptor.members);
  }

  if (request.on_done == nullptr) return;
  task.on_done = [on_done = request.on_done, context = request.context](const Error* error) {
    if (error == nullptr) return on_done(context, nullptr);
    const roundel_error view = to_c(*error);
    on_done(context, &view);
  };
}

}  // namespace

Task to_task(const roundel_request* given, Engine& engine, bool is_plan) {
  const roundel_request request = read_versioned(given, "the request");
  const Kind kind = to_kind(request.collective);
  const std::string_view name = to_name(request.name, "the name");
  Task task;
  task.work.descriptor = engine.descriptor_pool().make([&](Descriptor& descriptor) {
    descriptor.kind = kind;
    descriptor.name = name;
    descriptor.is_plan = is_plan;
    try {
      read_request(request, engine, descriptor, task);
    } catch (const Error& error) {
      throw descriptor.with_label(error);
    }
  });
  return task;
}

Work to_work(const Plan& plan, const roundel_tensor* inputs, const roundel_tensor* outputs,
             Rank rank) try {
  const Descriptor& descriptor = *plan.descriptor;
  Work work;
  for (std::size_t i = 0; i < descriptor.tensors.size(); ++i) {
    work.inputs.push_back(
        checked_view(read_versioned(inputs, i, "inputs"), descriptor.tensors[i], "an input"));
  }
  const roundel_request request{
      .count = descriptor.tensors.size(), .inputs = inputs, .outputs = outputs};
  RequestTensors(request, *plan.set, rank, work).read_outputs(descriptor);
  return work;
} catch (const Error& error) {
  throw plan.descriptor->with_label(error);
}

}  // namespace roundel
