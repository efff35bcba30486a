#include "ops/collectives/layout.h"

#include <numeric>
#include <utility>

namespace roundel {
namespace {

/// Appends the first `rows[0]` rows of a tensor to `shares[0]`, the next to `shares[1]`, and so on.
void deal_rows(const TensorView& view, const TensorType& type, std::span<const std::int64_t> rows,
               std::span<BufferList> shares) {
  for (std::size_t member = 0, offset = 0; member < shares.size(); ++member) {
    const std::size_t size = static_cast<std::size_t>(rows[member]) * type.row_bytes();
    shares[member].append(view, {offset, size});
    offset += size;
  }
}

/// If there is no memory, the operation fails here but still takes part, for the others' sake.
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
    deal_rows(work->inputs.front(), descriptor.tensors.front(), descriptor.splits, inputs);
  }
  return context.of_present(std::move(inputs));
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
      deal_rows(work->outputs[tensor], work->descriptor->tensors[tensor], counts, outputs);
    }
  }
  return context.of_present(std::move(outputs));
}

Scattering scatter_rows(const CollectiveContext& context, Works works, DType dtype,
                        std::size_t alignment) {
  const std::size_t members = context.set().size();
  std::vector<BufferList> shares(members, BufferList(alignment));
  BufferList outputs(alignment);
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorType& type = work->descriptor->tensors[tensor];
      if (type.dtype != dtype) continue;
      for (std::size_t member = 0, offset = 0; member < members; ++member) {
        const std::int64_t rows = scattered_rows(type.shape.front(), member, members);
        const std::size_t size = static_cast<std::size_t>(rows) * type.row_bytes();
        shares[member].append(work->inputs[tensor], {offset, size});
        if (member == context.own_index()) outputs.append(work->outputs[tensor], {0, size});
        offset += size;
      }
    }
  }
  return {context.of_present(std::move(shares)), std::move(outputs)};
}

}  // namespace roundel
