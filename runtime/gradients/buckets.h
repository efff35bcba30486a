#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/plan.h"

namespace roundel::gradients {

/// How a gradient is sent. If ranks disagree, they use the minimum of each field.
struct Form {
  /// 0 for a dense gradient. The caller reduces sparse ones itself.
  std::int32_t sparse_dimensions = 0;
  /// Whether it is only what was added to a gradient that had been reduced already.
  bool is_increment = false;

  static auto fields(auto& self) { return std::tie(self.sparse_dimensions, self.is_increment); }
};

struct ParameterOptions {
  Reduction reduction;
  /// Parameters share a bucket only if this is equal.
  std::int64_t group = 0;
  /// The dtype in which a floating-point gradient is sent.
  std::optional<DType> compression;
};

struct Bucket;

/// A parameter, and its gradient in the current round. Ranks match parameters by name.
struct Parameter {
  std::string name;
  std::uint64_t name_hash = 0;
  std::size_t index = 0;
  /// The calls of `add` that have had no `remove` yet.
  std::size_t users = 0;
  ParameterOptions options;

  Bucket* bucket = nullptr;
  /// The position in the bucket.
  std::size_t position = 0;

  /// Set once the gradient is ready in this round.
  std::optional<Form> form;
  bool is_sent = false;
  Device device = Device::cpu;
  /// What is sent and received. With compression, both are `compressed`.
  TensorType type;
  TensorView input;
  TensorView output;

  std::vector<std::byte> compressed;
  /// What the finite check calls the gradient, if not `name`.
  std::string label;
};

/// Gradients that are sent as one operation, with the same descriptor at every step.
struct Bucket {
  /// A hash of the members' names.
  std::uint64_t id = 0;
  std::vector<Parameter*> members;
  SharedDescriptor descriptor;
  std::optional<Plan> plan;

  /// The members that are ready in this round, with the expected type.
  std::size_t ready = 0;
  bool is_sent = false;

  [[nodiscard]] bool is_full() const { return ready == members.size(); }
  /// Whether the parameter's gradient is still what the descriptor says.
  [[nodiscard]] bool fits(const Parameter& member) const;
  /// Members are ready in the same order at every step, and forward and backward have evicted them
  /// from the caches. Loading the next ones early halves the cost of a small gradient.
  void prefetch_after(const Parameter& member) const;
};

/// Returns the descriptor that reduces these parameters' current gradients as one operation.
Descriptor describe(std::span<Parameter* const> parameters, SetId set);

/// Splits tensors of these sizes, in the order of backward, into runs that each make a bucket.
/// Returns the length of each run.
std::vector<std::size_t> split_into_buckets(std::span<const std::size_t> bytes, Device device);

/// The parameters of one process set, and their buckets. Not thread-safe.
///
/// Each rank adds and removes parameters whenever its garbage collector lets it. But buckets change
/// only through `rebuild` and `clear`, with arguments that all ranks agree on, so all ranks have
/// the same buckets. A bucket therefore keeps its members even after they are removed.
class BucketTable {
 public:
  /// Returns the parameter's index. A name that is known keeps its index and its bucket.
  std::size_t add(std::string_view name, const ParameterOptions& options);
  void remove(std::size_t index);
  /// Throws if the index is not that of a parameter.
  Parameter& at(std::size_t index);
  /// Returns null if there is no such parameter, or it has been removed.
  Parameter* find(std::string_view name);
  Bucket* find(std::uint64_t id);

  [[nodiscard]] bool has_cuda_buckets() const;
  /// Equal on ranks that have the same buckets.
  [[nodiscard]] std::uint64_t digest() const;
  /// The ids of the buckets that have lost a member.
  [[nodiscard]] std::vector<std::uint64_t> outdated() const;

  /// Puts `parameters` into new buckets, in this order, and ends their old buckets and `outdated`.
  void rebuild(std::span<Parameter* const> parameters, std::span<const std::uint64_t> outdated,
               SetId set);
  void clear();

 private:
  void dissolve(const Bucket& bucket);
  void erase_if_unused(const Parameter& parameter);

  /// Keeps the parameters on a few pages. Every step reads them all, with cold caches.
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::map<std::string, Parameter, std::less<>> parameters_{&pool_};
  /// Null where an index is free.
  std::vector<Parameter*> by_index_;
  std::vector<std::size_t> free_indices_;
  std::map<std::uint64_t, Bucket> buckets_;
};

}  // namespace roundel::gradients
