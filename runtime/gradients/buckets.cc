#include "runtime/gradients/buckets.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <tuple>
#include <utility>

#include "base/limits.h"
#include "ops/cuda/pack_args.h"

namespace roundel::gradients {
namespace {

// A bucket must be large enough to hide an operation's latency, and small enough to overlap with
// backward. A GPU moves more data in that latency.
constexpr std::size_t kCpuBucketBytes = std::size_t{4} << 20;
constexpr std::size_t kCudaBucketBytes = std::size_t{25} << 20;
constexpr std::size_t kMaxBucketTensors = 4096;

/// These come first in a CUDA bucket, because padding between two members forces it to be packed.
bool needs_no_padding(const Parameter* parameter) {
  return parameter->type.bytes() % cuda::kVectorBytes == 0;
}

}  // namespace

bool Bucket::fits(const Parameter& member) const {
  return member.type == descriptor->tensors[member.position] &&
         member.device == descriptor->device && member.options.reduction == descriptor->reduction;
}

void Bucket::prefetch_after(const Parameter& member) const {
  constexpr std::size_t kLineBytes = 64;
  const std::size_t next = member.position + 1;
  if (next + 1 >= members.size()) return;
  __builtin_prefetch(members[next]->type.shape.data());
  __builtin_prefetch(descriptor->tensors[next].shape.data());
  for (std::size_t offset = 0; offset < sizeof(Parameter); offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(members[next + 1]) + offset);
  }
}

Descriptor describe(std::span<Parameter* const> parameters, SetId set) {
  const Parameter& first = *parameters.front();
  Descriptor descriptor{.kind = Kind::allreduce,
                        .set = set,
                        .name = first.name,
                        .device = first.device,
                        .reduction = first.options.reduction};
  if (parameters.size() > 1) {
    const std::string more = concat(" and ", parameters.size() - 1, " more");
    descriptor.name = first.name.substr(0, limits::kNameBytes - more.size()) + more;
  }
  for (const Parameter* parameter : parameters) descriptor.tensors.push_back(parameter->type);
  return descriptor;
}

std::vector<std::size_t> split_into_buckets(std::span<const std::size_t> bytes, Device device) {
  const std::size_t limit = device == Device::cuda ? kCudaBucketBytes : kCpuBucketBytes;
  std::vector<std::size_t> lengths;
  std::size_t filled = 0;
  for (const std::size_t size : bytes) {
    // On a GPU, so large a tensor is reduced by a call of its own anyway.
    const bool is_alone = device == Device::cuda && size >= limit;
    if (lengths.empty() || filled >= limit || is_alone || lengths.back() == kMaxBucketTensors) {
      lengths.push_back(0);
      filled = 0;
    }
    ++lengths.back();
    filled += size;
  }
  return lengths;
}

std::size_t BucketTable::add(std::string_view name, const ParameterOptions& options) {
  const auto [found, is_new] = parameters_.try_emplace(std::string(name));
  Parameter& parameter = found->second;
  if (is_new) {
    if (free_indices_.empty()) {
      free_indices_.push_back(by_index_.size());
      by_index_.push_back(nullptr);
    }
    parameter = {.name = found->first,
                 .name_hash = std::hash<std::string_view>()(name),
                 .index = free_indices_.back()};
    free_indices_.pop_back();
    by_index_[parameter.index] = &parameter;
  }
  ++parameter.users;
  parameter.options = options;
  return parameter.index;
}

void BucketTable::remove(std::size_t index) {
  Parameter& parameter = at(index);
  --parameter.users;
  erase_if_unused(parameter);
}

Parameter& BucketTable::at(std::size_t index) {
  Parameter* const parameter = index < by_index_.size() ? by_index_[index] : nullptr;
  if (parameter != nullptr && parameter->users != 0) return *parameter;
  throw invalid_argument("the reducer has no parameter ", index);
}

Parameter* BucketTable::find(std::string_view name) {
  const auto found = parameters_.find(name);
  return found != parameters_.end() && found->second.users != 0 ? &found->second : nullptr;
}

Bucket* BucketTable::find(std::uint64_t id) {
  const auto found = buckets_.find(id);
  return found != buckets_.end() ? &found->second : nullptr;
}

bool BucketTable::has_cuda_buckets() const {
  return std::ranges::any_of(
      buckets_, [](const auto& entry) { return entry.second.descriptor->device == Device::cuda; });
}

std::uint64_t BucketTable::digest() const {
  std::uint64_t sum = 0;
  for (const auto& [id, bucket] : buckets_) sum += id;
  return sum;
}

std::vector<std::uint64_t> BucketTable::outdated() const {
  std::vector<std::uint64_t> ids;
  for (const auto& [id, bucket] : buckets_) {
    if (std::ranges::count(bucket.members, 0U, &Parameter::users) != 0) ids.push_back(id);
  }
  return ids;
}

void BucketTable::rebuild(std::span<Parameter* const> parameters,
                          std::span<const std::uint64_t> outdated, SetId set) {
  for (const std::uint64_t id : outdated) {
    if (const Bucket* const bucket = find(id)) dissolve(*bucket);
  }
  using Key = std::tuple<std::int64_t, Device, ReduceOp, double, double>;
  std::map<Key, std::vector<Parameter*>> alike;
  for (Parameter* parameter : parameters) {
    if (parameter->bucket != nullptr) dissolve(*parameter->bucket);
    const auto& [op, prescale, postscale] = parameter->options.reduction;
    alike[{parameter->options.group, parameter->device, op, prescale, postscale}].push_back(
        parameter);
  }

  for (auto& [key, list] : alike) {
    std::vector<std::size_t> bytes(list.size());
    std::ranges::transform(list, bytes.begin(), [](auto* each) { return each->type.bytes(); });
    std::span<Parameter*> rest = list;
    for (const std::size_t length : split_into_buckets(bytes, list.front()->device)) {
      const std::span members = std::exchange(rest, rest.subspan(length)).first(length);
      if (members.front()->device == Device::cuda)
        std::ranges::stable_partition(members, needs_no_padding);
      std::size_t id = 0;
      for (const Parameter* member : members) boost::hash_combine(id, member->name_hash);
      Bucket& bucket = buckets_[id] = {
          .id = id, .descriptor = std::make_shared<const Descriptor>(describe(members, set))};
      for (Parameter* member : members) {
        member->bucket = &bucket;
        member->position = bucket.members.size();
        bucket.members.push_back(member);
      }
    }
  }
}

void BucketTable::clear() {
  while (!buckets_.empty()) dissolve(buckets_.begin()->second);
}

void BucketTable::dissolve(const Bucket& bucket) {
  const auto node = buckets_.extract(bucket.id);
  for (Parameter* member : node.mapped().members) {
    member->bucket = nullptr;
    erase_if_unused(*member);
  }
}

void BucketTable::erase_if_unused(const Parameter& parameter) {
  if (parameter.users != 0 || parameter.bucket != nullptr) return;
  by_index_[parameter.index] = nullptr;
  free_indices_.push_back(parameter.index);
  parameters_.erase(parameters_.find(parameter.name));
}

}  // namespace roundel::gradients
