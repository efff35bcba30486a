#include "ops/collectives/layout.h"

#include <numeric>
#include <utility>

namespace roundel {
namespace {

/// A slow network moves this much in about half a second.
constexpr std::size_t kMaxDiscardedBytes = std::size_t{64} << 20;

/// Appends the first `rows[0]` rows of a tensor to `shards[0]`, the next to `shards[1]`, and so on.
void split_rows(const TensorView& view, const TensorType& type, std::span<const std::int64_t> rows,
                std::span<BufferList> shards) {
  for (std::size_t member = 0, offset = 0; member < shards.size(); ++member) {
    const std::size_t size = static_cast<std::size_t>(rows[member]) * type.row_bytes();
    shards[member].append(view, {offset, size});
    offset += size;
  }
}

/// If allocation fails, the operation fails on this rank but still runs, so that peers can finish.
TensorView allocate_output(Work& work, std::size_t tensor, std::span<const std::int64_t> rows) {
  TensorType type = work.descriptor->tensors[tensor];
  type.shape.front() = std::reduce(rows.begin(), rows.end());
  void* const memory = work.allocate(tensor, type);
  if (memory == nullptr && type.bytes() != 0) {
    work.failure.emplace(ErrorCode::system,
                         concat("cannot allocate ", type.bytes(), " bytes for the output"));
  }
  return {memory, type};
}

}  // namespace

BufferList whole_inputs(Works works, std::size_t alignment) {
  BufferList inputs(alignment);
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      inputs.append(work->inputs[tensor], {0, work->descriptor->tensors[tensor].bytes()});
    }
  }
  return inputs;
}

std::vector<BufferList> split_inputs(const CollectiveContext& context, Works works,
                                     std::size_t alignment) {
  std::vector<BufferList> inputs(context.set().size(), BufferList(alignment));
  for (const Work* work : works) {
    const Descriptor& descriptor = *work->descriptor;
    split_rows(work->inputs.front(), descriptor.tensors.front(), descriptor.splits, inputs);
  }
  return context.without_joined(std::move(inputs));
}

std::vector<BufferList> allocate_outputs(const CollectiveContext& context, Works works,
                                         std::span<const std::int64_t> rows,
                                         std::size_t alignment) {
  const std::size_t members = context.set().size();
  std::vector<BufferList> outputs(members, BufferList(alignment));
  for (Work* work : works) {
    work->outputs.resize(work->inputs.size());
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      if (rows.size() < members) throw Error(ErrorCode::system, "a commit lacks row counts");
      const auto counts = rows.first(members);
      rows = rows.subspan(members);
      if (work->received_splits != nullptr) std::ranges::copy(counts, work->received_splits);
      work->outputs[tensor] = allocate_output(*work, tensor, counts);
      split_rows(work->outputs[tensor], work->descriptor->tensors[tensor], counts, outputs);
    }
  }
  return context.without_joined(std::move(outputs));
}

void check_discardable(Works works, std::span<const BufferList> outputs) {
  for (const Work* work : works) {
    if (!work->failure || total_size(outputs) <= kMaxDiscardedBytes) continue;
    throw Error(ErrorCode::system,
                concat(work->failure->what(), " of ", work->descriptor->label()));
  }
}

ReduceScatterLayout reducescatter_layout(const CollectiveContext& context, Works works, DType dtype,
                                         std::size_t alignment) {
  const std::size_t members = context.set().size();
  std::vector<BufferList> shards(members, BufferList(alignment));
  BufferList outputs(alignment);
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorType& type = work->descriptor->tensors[tensor];
      if (type.dtype != dtype) continue;
      for (std::size_t member = 0, offset = 0; member < members; ++member) {
        const std::int64_t rows = reducescatter_rows(type.shape.front(), member, members);
        const std::size_t size = static_cast<std::size_t>(rows) * type.row_bytes();
        shards[member].append(work->inputs[tensor], {offset, size});
        if (member == context.index_in_set()) outputs.append(work->outputs[tensor], {0, size});
        offset += size;
      }
    }
  }
  return {context.without_joined(std::move(shards)), std::move(outputs)};
}

}  // namespace roundel
