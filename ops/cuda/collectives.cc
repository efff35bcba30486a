#include "ops/cuda/collectives.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ops/collectives/reducer.h"
#include "ops/cuda/host_fallback.h"

namespace roundel::cuda {
namespace {

using enum Packer::Direction;

bool is_broadcast(Kind kind) {
  return kind == Kind::broadcast || kind == Kind::send_recv;
}

std::size_t padded(std::size_t bytes) {
  return (bytes + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
}

/// Tensors that are fused into the same NCCL calls. Inputs and outputs have the same layout.
struct Bucket {
  BufferList inputs{kVectorBytes};
  BufferList outputs{kVectorBytes};
};

/// The first bucket fuses all tensors smaller than `large` bytes. Every other tensor gets its own
/// bucket, because a separate NCCL call costs less than packing and unpacking it.
std::vector<Bucket> make_buckets(Works works, std::optional<DType> only, std::size_t large) {
  std::vector<Bucket> buckets(1);
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorType& type = work->descriptor->tensors[tensor];
      if (only && type.dtype != *only) continue;
      Bucket& chosen = type.bytes() < large ? buckets.front() : buckets.emplace_back();
      chosen.inputs.append(work->inputs[tensor], {0, type.bytes()});
      chosen.outputs.append(work->outputs[tensor], {0, type.bytes()});
    }
  }
  return buckets;
}

}  // namespace

NcclCollective::NcclCollective(const LaunchContext& launch, Communicator& communicator,
                               Workspace workspace)
    : launch_(launch),
      communicator_(communicator),
      workspace_(workspace),
      descriptor_(*launch.works.front()->descriptor),
      staging_(workspace.staging.data()),
      members_(launch.collective.ranks().size()),
      me_(launch.collective.own_member()) {
  if (!reduces(descriptor_.kind) && !is_broadcast(descriptor_.kind)) {
    outputs_ =
        split_outputs(launch.collective, launch.works, launch.batch.rows.expand(), kVectorBytes);
  }
}

void NcclCollective::run() {
  if (is_broadcast(descriptor_.kind)) return broadcast();
  if (descriptor_.kind == Kind::allgather) return allgather();
  if (!reduces(descriptor_.kind)) return alltoall();
  for (const DType dtype : dtypes_of(launch_.works)) {
    const auto reduction =
        to_nccl_reduction(dtype, descriptor_.reduction, launch_.collective.set().size());
    if (!reduction) {
      reduce_on_host(launch_, communicator_.gpu(), workspace_.stream, dtype);
    } else if (descriptor_.kind == Kind::allreduce) {
      allreduce(dtype, *reduction);
    } else {
      reducescatter(dtype, *reduction);
    }
  }
}

void NcclCollective::allreduce(DType dtype, const NcclReduction& reduction) {
  const std::size_t step = slot_bytes(1);
  for (const auto& [inputs, outputs] : make_buckets(launch_.works, dtype, slot_bytes(4))) {
    for (std::size_t offset = 0; offset < inputs.size(); offset += step) {
      const Range chunk = inputs.part(offset, step);
      std::byte* const output = find_contiguous(outputs, chunk);
      std::byte* const to = output != nullptr ? output : staging_;
      const std::byte* from = find_contiguous(inputs, chunk);
      if (from == nullptr || reduction.before.kind != Transform::Kind::none) {
        make_packer(pack, to, reduction.before).add(inputs, chunk).launch();
        from = to;
      }
      const std::size_t count = chunk.size / size_of(reduction.dtype);
      enqueue(std::array{
          Call{Call::Kind::allreduce, from, to, count, 0, reduction.dtype, reduction.op}});
      if (output == nullptr || reduction.after.kind != Transform::Kind::none) {
        make_packer(unpack, to, reduction.after).add(outputs, chunk).launch();
      }
    }
  }
}

/// NCCL needs equal shards, so all are padded to the longest: by at most one row for each tensor.
void NcclCollective::reducescatter(DType dtype, const NcclReduction& reduction) {
  const ReduceScatterLayout layout =
      reducescatter_layout(launch_.collective, launch_.works, dtype, kVectorBytes);
  const auto is_uneven = [](const Work* work) { return !work->descriptor->splits.empty(); };
  if (descriptor_.kind == Kind::reduce || std::ranges::any_of(launch_.works, is_uneven))
    return reduce(layout, reduction);
  const auto& [shards, outputs] = layout;
  const std::size_t step = slot_bytes(members_);
  for (std::size_t offset = 0, end = max_size(shards); offset < end; offset += step) {
    const std::size_t size = padded(std::min(step, end - offset));
    Packer packer = make_packer(pack, staging_, reduction.before);
    for (std::size_t member = 0; member < members_; ++member) {
      packer.add(shards[member], shards[member].part(offset, step), member * size);
    }
    packer.launch();
    std::byte* const mine = staging_ + me_ * size;
    const std::size_t count = size / size_of(reduction.dtype);
    enqueue(std::array{
        Call{Call::Kind::reducescatter, staging_, mine, count, 0, reduction.dtype, reduction.op}});
    make_packer(unpack, mine, reduction.after).add(outputs, outputs.part(offset, step)).launch();
  }
}

void NcclCollective::reduce(const ReduceScatterLayout& layout, const NcclReduction& reduction) {
  const std::size_t step = slot_bytes(1);
  for (std::size_t root = 0; root < members_; ++root) {
    const BufferList& shard = layout.shards[root];
    for (std::size_t offset = 0; offset < shard.size(); offset += step) {
      const Range chunk = shard.part(offset, step);
      make_packer(pack, staging_, reduction.before).add(shard, chunk).launch();
      const std::size_t count = chunk.size / size_of(reduction.dtype);
      enqueue(std::array{Call{Call::Kind::reduce, staging_, staging_, count, root, reduction.dtype,
                              reduction.op}});
      if (root == me_)
        make_packer(unpack, staging_, reduction.after).add(layout.outputs, chunk).launch();
    }
  }
}

void NcclCollective::broadcast() {
  const std::size_t root = launch_.collective.member_of(root_of(descriptor_, launch_.batch));
  std::vector<BufferList> from_each(members_);
  for (auto& [inputs, outputs] : make_buckets(launch_.works, std::nullopt, slot_bytes(4))) {
    from_each[root] = std::move(outputs);
    allgatherv(inputs, from_each);
  }
}

void NcclCollective::allgather() {
  const BufferList inputs = whole_inputs(launch_.works, kVectorBytes);
  const auto has_same_size = [&](const BufferList& other) { return other.size() == inputs.size(); };
  if (!std::ranges::all_of(outputs_, has_same_size)) return allgatherv(inputs, outputs_);

  const std::size_t step = slot_bytes(members_);
  for (std::size_t offset = 0; offset < inputs.size(); offset += step) {
    const Range chunk = inputs.part(offset, step);
    const std::size_t size = padded(chunk.size);
    std::byte* const mine = staging_ + me_ * size;
    make_packer(pack, mine).add(inputs, chunk).launch();
    enqueue(std::array{Call{Call::Kind::allgather, mine, staging_, size}});
    Packer unpacker = make_packer(unpack, staging_);
    for (std::size_t member = 0; member < members_; ++member) {
      unpacker.add(outputs_[member], chunk, member * size);
    }
    unpacker.launch();
  }
}

void NcclCollective::allgatherv(const BufferList& input, std::span<const BufferList> outputs) {
  const auto is_empty = [](const BufferList& output) { return output.size() == 0; };
  const auto senders =
      members_ - static_cast<std::size_t>(std::ranges::count_if(outputs, is_empty));
  if (senders == 0) return;
  const std::size_t step = slot_bytes(senders);
  std::vector<Call> calls;
  for (std::size_t offset = 0, end = max_size(outputs); offset < end; offset += step) {
    calls.clear();
    for (std::size_t member = 0; member < members_; ++member) {
      const Range chunk = outputs[member].part(offset, step);
      if (chunk.size == 0) continue;
      std::byte* to = outputs[member].find_dense(chunk);
      if (to == nullptr) to = staging_ + calls.size() * step;
      const std::byte* from = member == me_ ? input.find_dense(chunk) : to;
      if (from == nullptr) {
        make_packer(pack, to).add(input, chunk).launch();
        from = to;
      }
      calls.push_back({Call::Kind::broadcast, from, to, chunk.size, member});
    }
    enqueue(calls);
    Packer unpacker = make_packer(unpack, staging_);
    for (std::size_t slot = 0; slot < calls.size(); ++slot) {
      const bool is_own_send = descriptor_.kind == Kind::send_recv && calls[slot].peer == me_;
      if (calls[slot].to != staging_ + slot * step || is_own_send) continue;
      unpacker.add(outputs[calls[slot].peer], {offset, calls[slot].count}, slot * step);
    }
    unpacker.launch();
  }
}

/// Ranks may need different numbers of rounds, but each pair agrees on the rounds that it shares.
void NcclCollective::alltoall() {
  const std::vector<BufferList> inputs =
      split_inputs(launch_.collective, launch_.works, kVectorBytes);
  const std::size_t step = slot_bytes(2 * members_);
  std::byte* const inbox = staging_ + members_ * step;
  const std::size_t end = std::max(max_size(inputs), max_size(outputs_));
  std::vector<Call> calls;
  for (std::size_t offset = 0; offset < end; offset += step) {
    calls.clear();
    Packer packer = make_packer(pack, staging_);
    for (std::size_t member = 0; member < members_; ++member) {
      if (const Range out = inputs[member].part(offset, step); out.size != 0) {
        const std::byte* from = inputs[member].find_dense(out);
        if (from == nullptr) {
          packer.add(inputs[member], out, member * step);
          from = staging_ + member * step;
        }
        calls.push_back({Call::Kind::send, from, nullptr, out.size, member});
      }
      if (const Range in = outputs_[member].part(offset, step); in.size != 0) {
        std::byte* const output = outputs_[member].find_dense(in);
        std::byte* const to = output != nullptr ? output : inbox + member * step;
        calls.push_back({Call::Kind::receive, nullptr, to, in.size, member});
      }
    }
    packer.launch();
    enqueue(calls);
    Packer unpacker = make_packer(unpack, inbox);
    for (std::size_t member = 0; member < members_; ++member) {
      const Range in = outputs_[member].part(offset, step);
      if (outputs_[member].find_dense(in) == nullptr) {
        unpacker.add(outputs_[member], in, member * step);
      }
    }
    unpacker.launch();
  }
}

std::byte* NcclCollective::find_contiguous(const BufferList& tensors, Range range) const {
  if (std::byte* const within_one = tensors.find_dense(range)) return within_one;
  std::byte* const start = tensors.find_dense(range.part(0, 1));
  bool is_contiguous = start != nullptr;
  tensors.for_each(range, [&](const TensorView& view, Range within, std::size_t done) {
    is_contiguous = is_contiguous && view.dense() && view.data() + within.offset == start + done;
  });
  // Two allocations may be adjacent by chance, and NCCL may register a buffer by its allocation.
  Plugin& plugin = communicator_.gpu().plugin();
  return is_contiguous && plugin.is_one_allocation(start, start + range.size - 1) ? start : nullptr;
}

std::size_t NcclCollective::slot_bytes(std::size_t slots) const {
  return workspace_.staging.size() / slots / kVectorBytes * kVectorBytes;
}

}  // namespace roundel::cuda
