#include "ops/cuda/collectives.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ops/collectives/layout.h"
#include "ops/collectives/reducer.h"
#include "ops/cuda/host_fallback.h"
#include "ops/cuda/packer.h"

namespace roundel::cuda {
namespace {

using enum Packer::Direction;

std::size_t padded(std::size_t bytes) {
  return (bytes + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
}

/// Tensors whose outputs are laid out as their inputs are.
struct Bundle {
  BufferList inputs{kVectorBytes};
  BufferList outputs{kVectorBytes};
};

/// The first has the tensors of less than `large` bytes. Each of the others has one to itself, for
/// which a call of its own costs less than two copies.
std::vector<Bundle> bundle(Works works, std::optional<DType> only, std::size_t large) {
  std::vector<Bundle> bundles(1);
  for (const Work* work : works) {
    for (std::size_t tensor = 0; tensor < work->inputs.size(); ++tensor) {
      const TensorType& type = work->descriptor->tensors[tensor];
      if (only && type.dtype != *only) continue;
      Bundle& chosen = type.bytes() < large ? bundles.front() : bundles.emplace_back();
      chosen.inputs.append(work->inputs[tensor], {0, type.bytes()});
      chosen.outputs.append(work->outputs[tensor], {0, type.bytes()});
    }
  }
  return bundles;
}

}  // namespace

Collective::Collective(const LaunchContext& launch_context, Gpu& gpu, Enqueue enqueue)
    : launch_context_(launch_context),
      gpu_(gpu),
      enqueue_(std::move(enqueue)),
      descriptor_(*launch_context.works.front()->descriptor),
      staging_(gpu.staging().data()),
      members_(launch_context.context.ranks().size()),
      me_(launch_context.context.own_number()) {
  if (has_uneven_rows(descriptor_.kind)) {
    arrivals_ = allocate_outputs(launch_context.context, launch_context.works,
                                 launch_context.batch.rows, kVectorBytes);
  }
}

void Collective::run() {
  if (has_root(descriptor_.kind)) return broadcast();
  if (descriptor_.kind == Kind::allgather) return allgather();
  if (descriptor_.kind == Kind::alltoall) return alltoall();
  for (const DType dtype : dtypes_of(launch_context_.works)) {
    const auto recipe =
        find_recipe(dtype, descriptor_.reduction, launch_context_.context.set().size());
    if (!recipe) {
      reduce_on_host(launch_context_, gpu_, dtype);
    } else if (descriptor_.kind == Kind::allreduce) {
      allreduce(dtype, *recipe);
    } else {
      reducescatter(dtype, *recipe);
    }
  }
}

void Collective::allreduce(DType dtype, const Recipe& recipe) {
  const std::size_t step = slot_bytes(1);
  for (const auto& [inputs, outputs] : bundle(launch_context_.works, dtype, slot_bytes(4))) {
    for (std::size_t offset = 0; offset < inputs.size(); offset += step) {
      const Range chunk = inputs.part(offset, step);
      std::byte* const output = outputs.find_dense(chunk);
      std::byte* const to = output != nullptr ? output : staging_;
      const std::byte* from = inputs.find_dense(chunk);
      if (from == nullptr || recipe.before.kind != Change::Kind::none) {
        Packer(gpu_, pack, to, recipe.before).add(inputs, chunk).launch();
        from = to;
      }
      const std::size_t count = chunk.size / size_of(recipe.dtype);
      enqueue_(
          std::array{Call{Call::Kind::allreduce, from, to, count, 0, recipe.dtype, recipe.op}});
      if (output == nullptr || recipe.after.kind != Change::Kind::none) {
        Packer(gpu_, unpack, to, recipe.after).add(outputs, chunk).launch();
      }
    }
  }
}

/// NCCL wants equal shares, so they are padded to the longest. They differ by a row at most.
void Collective::reducescatter(DType dtype, const Recipe& recipe) {
  const auto [shares, outputs] =
      scatter_rows(launch_context_.context, launch_context_.works, dtype, kVectorBytes);
  const std::size_t step = slot_bytes(members_);
  for (std::size_t offset = 0, end = longest(shares); offset < end; offset += step) {
    const std::size_t size = padded(std::min(step, end - offset));
    Packer packer(gpu_, pack, staging_, recipe.before);
    for (std::size_t member = 0; member < members_; ++member) {
      packer.add(shares[member], shares[member].part(offset, step), member * size);
    }
    packer.launch();
    std::byte* const mine = staging_ + me_ * size;
    const std::size_t count = size / size_of(recipe.dtype);
    enqueue_(std::array{
        Call{Call::Kind::reducescatter, staging_, mine, count, 0, recipe.dtype, recipe.op}});
    Packer(gpu_, unpack, mine, recipe.after).add(outputs, outputs.part(offset, step)).launch();
  }
}

void Collective::broadcast() {
  const std::size_t root = launch_context_.context.member_of(descriptor_.root);
  std::vector<BufferList> from_each(members_);
  for (auto& [inputs, outputs] : bundle(launch_context_.works, std::nullopt, slot_bytes(4))) {
    from_each[root] = std::move(outputs);
    share(inputs, from_each);
  }
}

void Collective::allgather() {
  const BufferList inputs = whole_inputs(launch_context_.works, kVectorBytes);
  const auto is_as_long = [&](const BufferList& other) { return other.size() == inputs.size(); };
  if (!std::ranges::all_of(arrivals_, is_as_long)) return share(inputs, arrivals_);

  const std::size_t step = slot_bytes(members_);
  for (std::size_t offset = 0; offset < inputs.size(); offset += step) {
    const Range chunk = inputs.part(offset, step);
    const std::size_t size = padded(chunk.size);
    std::byte* const mine = staging_ + me_ * size;
    Packer(gpu_, pack, mine).add(inputs, chunk).launch();
    enqueue_(std::array{Call{Call::Kind::allgather, mine, staging_, size}});
    Packer unpacker(gpu_, unpack, staging_);
    for (std::size_t member = 0; member < members_; ++member) {
      unpacker.add(arrivals_[member], chunk, member * size);
    }
    unpacker.launch();
  }
}

void Collective::share(const BufferList& input, std::span<const BufferList> outputs) {
  const auto is_silent = [](const BufferList& output) { return output.size() == 0; };
  const auto senders =
      members_ - static_cast<std::size_t>(std::ranges::count_if(outputs, is_silent));
  if (senders == 0) return;
  const std::size_t step = slot_bytes(senders);
  std::vector<Call> calls;
  for (std::size_t offset = 0, end = longest(outputs); offset < end; offset += step) {
    calls.clear();
    for (std::size_t member = 0; member < members_; ++member) {
      const Range chunk = outputs[member].part(offset, step);
      if (chunk.size == 0) continue;
      std::byte* to = outputs[member].find_dense(chunk);
      if (to == nullptr) to = staging_ + calls.size() * step;
      const std::byte* from = member == me_ ? input.find_dense(chunk) : to;
      if (from == nullptr) {
        Packer(gpu_, pack, to).add(input, chunk).launch();
        from = to;
      }
      calls.push_back({Call::Kind::broadcast, from, to, chunk.size, member});
    }
    enqueue_(calls);
    Packer unpacker(gpu_, unpack, staging_);
    for (std::size_t slot = 0; slot < calls.size(); ++slot) {
      const bool is_own_send = descriptor_.kind == Kind::send_recv && calls[slot].peer == me_;
      if (calls[slot].to != staging_ + slot * step || is_own_send) continue;
      unpacker.add(outputs[calls[slot].peer], {offset, calls[slot].count}, slot * step);
    }
    unpacker.launch();
  }
}

/// Ranks may take different numbers of rounds, but the two of a pair agree on theirs.
void Collective::alltoall() {
  const std::vector<BufferList> inputs =
      split_inputs(launch_context_.context, launch_context_.works, kVectorBytes);
  const std::size_t step = slot_bytes(2 * members_);
  std::byte* const inbox = staging_ + members_ * step;
  const std::size_t end = std::max(longest(inputs), longest(arrivals_));
  std::vector<Call> calls;
  for (std::size_t offset = 0; offset < end; offset += step) {
    calls.clear();
    Packer packer(gpu_, pack, staging_);
    for (std::size_t member = 0; member < members_; ++member) {
      if (const Range out = inputs[member].part(offset, step); out.size != 0) {
        const std::byte* from = inputs[member].find_dense(out);
        if (from == nullptr) {
          packer.add(inputs[member], out, member * step);
          from = staging_ + member * step;
        }
        calls.push_back({Call::Kind::send, from, nullptr, out.size, member});
      }
      if (const Range in = arrivals_[member].part(offset, step); in.size != 0) {
        std::byte* const output = arrivals_[member].find_dense(in);
        std::byte* const to = output != nullptr ? output : inbox + member * step;
        calls.push_back({Call::Kind::receive, nullptr, to, in.size, member});
      }
    }
    packer.launch();
    enqueue_(calls);
    Packer unpacker(gpu_, unpack, inbox);
    for (std::size_t member = 0; member < members_; ++member) {
      const Range in = arrivals_[member].part(offset, step);
      if (arrivals_[member].find_dense(in) == nullptr) {
        unpacker.add(arrivals_[member], in, member * step);
      }
    }
    unpacker.launch();
  }
}

std::size_t Collective::slot_bytes(std::size_t slots) const {
  return gpu_.staging().size() / slots / kVectorBytes * kVectorBytes;
}

}  // namespace roundel::cuda
