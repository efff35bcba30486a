#include "ops/collectives/layout.h"

#include <numeric>
#include <utility>

namespace roundel {
namespace {

/// A slow network moves this much in about half a second.
constexpr std::size_t kMaxDiscardedBytes = std::size_t{64} << 20;

/// Appends `bytes(m)` bytes to each `lists[m]`: from `parts[m]` if there are parts, and otherwise
/// the next ones of `whole`.
template <typename Bytes>
void append_parts(const TensorView& whole, std::span<const TensorView> parts, Bytes bytes,
                  std::span<BufferList> lists) {
  for (std::size_t member = 0, offset = 0; member < lists.size(); ++member) {
    const std::size_t size = bytes(member);
    parts.empty() ? lists[member].append(whole, {offset, size})
                  : lists[member].append(parts[member], {0, size});
    offset += size;
  }
}

/// A reduce is a reducescatter that gives everything to the root.
std::size_t shard_bytes(const Descriptor& descriptor, const TensorType& input,
                        const ProcessSet& set, std::size_t member) {
  if (descriptor.kind == Kind::reduce)
    return set.ranks[member] == descriptor.root ? input.bytes() : 0;
  return static_cast<std::size_t>(shard_rows(descriptor, input, member, set.size())) *
         input.row_bytes();
}

/// Fails the operation on this rank unless the caller's output has exactly the room for what each
/// member sends. The operation still runs, so that peers can finish.
template <typename Bytes>
bool check_room(Work& work, std::size_t tensor, const ProcessSet& set, Bytes bytes) {
  const std::span parts = parts_of(work.output_parts, tensor, set.size());
  const std::size_t element = size_of(work.descriptor->tensors[tensor].dtype);
  for (std::size_t member = 0; member < set.size(); ++member) {
    const std::size_t room =
        parts.empty() ? work.outputs[tensor].size() / set.size() : parts[member].size();
    if (bytes(member) == room) continue;
    const Rank sender = set.ranks[member];
    work.failure.emplace(ErrorCode::mismatch,
                         concat("rank ", sender, " sent ", bytes(member) / element,
                                " elements, where ", room / element, " were expected"),
                         std::vector{sender});
    return false;
  }
  return true;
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

/// In a scatter, each rank receives from the root. In a gather, only the root receives.
void append_rooted_output(const CollectiveContext& context, const Work& work, std::size_t tensor,
                          std::vector<BufferList>& outputs) {
  const Descriptor& descriptor = *work.descriptor;
  const ProcessSet& set = context.set();
  const auto bytes = [&](std::size_t member) -> std::size_t {
    const Rank must_be_root =
        descriptor.kind == Kind::scatter ? set.ranks[member] : context.own_rank();
    return must_be_root == descriptor.root ? descriptor.tensors[tensor].bytes() : 0;
  };
  append_parts(work.outputs[tensor], parts_of(work.output_parts, tensor, set.size()), bytes,
               outputs);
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
    const TensorType& type = descriptor.tensors.front();
    const auto bytes = [&](std::size_t member) -> std::size_t {
      if (descriptor.kind == Kind::alltoall)
        return static_cast<std::size_t>(descriptor.splits[member]) * type.row_bytes();
      const Rank must_be_root =
          descriptor.kind == Kind::gather ? context.set().ranks[member] : context.own_rank();
      return must_be_root == descriptor.root ? type.bytes() : 0;
    };
    append_parts(work->inputs.front(), work->input_parts, bytes, inputs);
  }
  return context.without_joined(std::move(inputs));
}

std::vector<BufferList> split_outputs(const CollectiveContext& context, Works works,
                                      std::span<const std::int64_t> rows, std::size_t alignment) {
  static const TensorView discard;
  const ProcessSet& set = context.set();
  std::vector<BufferList> outputs(set.size(), BufferList(alignment));
  for (Work* work : works) {
    const Descriptor& descriptor = *work->descriptor;
    work->outputs.resize(descriptor.tensors.size());
    for (std::size_t tensor = 0; tensor < descriptor.tensors.size(); ++tensor) {
      const TensorType& type = descriptor.tensors[tensor];
      const std::span parts = parts_of(work->output_parts, tensor, set.size());
      if (has_root(descriptor.kind)) {
        append_rooted_output(context, *work, tensor, outputs);
        continue;
      }
      if (rows.size() < set.size()) throw Error(ErrorCode::system, "a commit lacks row counts");
      const auto counts = rows.first(set.size());
      rows = rows.subspan(set.size());
      const auto bytes = [&](std::size_t member) {
        return static_cast<std::size_t>(counts[member]) * type.row_bytes();
      };
      if (work->received_splits != nullptr) std::ranges::copy(counts, work->received_splits);
      if (work->allocate) work->outputs[tensor] = allocate_output(*work, tensor, counts);
      if (work->allocate || descriptor.is_plan || check_room(*work, tensor, set, bytes)) {
        append_parts(work->outputs[tensor], parts, bytes, outputs);
      } else {
        append_parts(discard, {}, bytes, outputs);
      }
    }
  }
  return context.without_joined(std::move(outputs));
}

void check_discardable(Works works, std::span<const BufferList> outputs) {
  for (const Work* work : works) {
    if (!work->failure || !work->allocate || total_size(outputs) <= kMaxDiscardedBytes) continue;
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
      const auto bytes = [&](std::size_t member) {
        return shard_bytes(*work->descriptor, type, context.set(), member);
      };
      append_parts(work->inputs[tensor], work->input_parts, bytes, shards);
      outputs.append(work->outputs[tensor], {0, bytes(context.index_in_set())});
    }
  }
  return {context.without_joined(std::move(shards)), std::move(outputs)};
}

}  // namespace roundel
