#include "runtime/gradients/agreement.h"

#include <utility>

namespace roundel::gradients {

std::vector<Range> Agreement::compare(std::span<const std::int64_t> values) const {
  // The maximum of a value's complement is the complement of its minimum.
  std::vector<Range> ranges;
  ranges.reserve(values.size());
  for (const std::int64_t value : values) ranges.push_back({~value, value});
  const TensorType type{DType::int64, {std::ssize(ranges), 2}};
  engine_.run(make_task(Kind::allreduce, ReduceOp::max, ranges.data(), type), timeout_);
  for (Range& range : ranges) range.lowest = ~range.lowest;
  return ranges;
}

OperationId Agreement::start_sum(std::int64_t& count) const {
  return engine_.submit(make_task(Kind::allreduce, ReduceOp::sum, &count, {DType::int64}),
                        /*released=*/false);
}

wire::Bytes Agreement::gather_bytes(wire::Bytes own) const {
  wire::Bytes all;
  Task task =
      make_task(Kind::allgather, ReduceOp::sum, own.data(), {DType::uint8, {std::ssize(own)}});
  task.work.outputs.clear();
  task.work.allocate = [&](std::size_t /*index*/, const TensorType& type) {
    all.resize(type.bytes());
    return all.data();
  };
  engine_.run(std::move(task), timeout_);
  return all;
}

Task Agreement::make_task(Kind kind, ReduceOp op, void* data, const TensorType& type) const {
  SharedDescriptor descriptor = engine_.descriptor_pool().make([&](Descriptor& draft) {
    draft.kind = kind;
    draft.set = set_->id;
    draft.name = name_;
    draft.tensors = {type};
    draft.reduction.op = op;
  });
  const TensorView view(data, type);
  return {set_, {std::move(descriptor), {view}, {view}}};
}

}  // namespace roundel::gradients
