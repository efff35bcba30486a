#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "base/ids.h"

namespace roundel {

enum class Kind : std::uint8_t {
  allreduce,
  allgather,
  broadcast,
  alltoall,
  reducescatter,
  reduce,
  gather,
  scatter,
  barrier,
  /// A send and its receive, which run as a broadcast between those two ranks.
  send_recv,
  add_set,
  remove_set,
  add_group,
  reset,
  join,
  last = join,
};

/// The values are those of `roundel_op`, which are Horovod's.
enum class ReduceOp : std::uint8_t {
  average,
  sum,
  adasum,
  min,
  max,
  product,
  bit_and,
  bit_or,
  bit_xor,
  last = bit_xor,
};

/// The values are those of `roundel_device`.
enum class Device : std::uint8_t { cpu, cuda, last = cuda };

std::string to_text(Kind kind);
std::string to_text(ReduceOp op);
std::string to_text(Device device);

inline bool is_bitwise(ReduceOp op) {
  return op == ReduceOp::bit_and || op == ReduceOp::bit_or || op == ReduceOp::bit_xor;
}

/// Whether this is a collective in which one member has a special part.
inline bool has_root(Kind kind) {
  return kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::gather ||
         kind == Kind::scatter;
}

inline bool reduces(Kind kind) {
  return kind == Kind::allreduce || kind == Kind::reducescatter || kind == Kind::reduce;
}

/// Whether the members' tensors may differ in their first dimension.
inline bool has_uneven_rows(Kind kind) {
  return kind == Kind::allgather || kind == Kind::alltoall;
}

inline bool moves_data(Kind kind) {
  return reduces(kind) || has_uneven_rows(kind) || has_root(kind) || kind == Kind::send_recv;
}

/// Whether all members of the set take part, as opposed to a send or a change to the job.
inline bool is_collective(Kind kind) {
  return kind == Kind::barrier || (moves_data(kind) && kind != Kind::send_recv);
}

using Shape = std::vector<std::int64_t>;

struct TensorType {
  DType dtype{};
  Shape shape;

  /// Throws if the shape has a negative extent or too many dimensions, or is too large for any
  /// memory.
  void check() const;
  [[nodiscard]] std::size_t bytes() const;
  /// The size of one step along the first dimension, which must exist.
  [[nodiscard]] std::size_t row_bytes() const;
  static auto fields(auto& self) { return std::tie(self.dtype, self.shape); }
  bool operator==(const TensorType&) const = default;
};

/// postscale × op(prescale × input)
struct Reduction {
  ReduceOp op = ReduceOp::sum;
  double prescale = 1;
  double postscale = 1;

  static auto fields(auto& self) { return std::tie(self.op, self.prescale, self.postscale); }
  bool operator==(const Reduction&) const = default;
};

/// Everything that a rank tells the others about one operation. A grouped call is one operation
/// with several tensors. Fields that the kind does not use keep their defaults.
struct Descriptor {
  Kind kind{};
  SetId set = SetId::world;
  /// Empty for an unnamed operation.
  std::string name;
  /// The inputs. For scatter, the output.
  std::vector<TensorType> tensors;
  Device device = Device::cpu;
  Reduction reduction;
  /// For send_recv, the sender.
  Rank root = 0;
  /// alltoall, and a reducescatter into unequal parts: the rows that go to each member.
  std::vector<std::int64_t> splits;
  /// add_set, remove_set, add_group: the ranks of that set. send_recv: its two ranks, or only the
  /// receiver if any rank may be the sender. Sorted.
  std::vector<Rank> members;
  /// Whether this only creates a plan for the operation, and so has no tensor data.
  bool is_plan = false;
  /// In a group: whether it shares memory with an earlier call, and so must not be fused with it.
  /// The ranks may differ in this.
  bool starts_batch = false;

  [[nodiscard]] bool is_from_any_rank() const {
    return kind == Kind::send_recv && members.size() == 1;
  }
  /// send_recv: the rank that is not the sender.
  [[nodiscard]] Rank receiver() const {
    return members.front() == root ? members.back() : members.front();
  }
  /// The total size of the tensors.
  [[nodiscard]] std::size_t bytes() const;
  /// Covers only the fields in which descriptors commonly differ.
  [[nodiscard]] std::size_t hash() const;
  /// How messages name the operation, such as `allreduce "fc1.weight"`.
  [[nodiscard]] std::string label() const;
  /// Returns `error` with this operation's label in front of its message.
  [[nodiscard]] Error with_label(const Error& error) const { return error.about(label(), name); }
  /// Refuses a name or a group that exceeds its limit.
  void check() const;

  static auto fields(auto& self) {
    return std::tie(self.kind, self.set, self.name, self.tensors, self.device, self.reduction,
                    self.root, self.splits, self.members, self.is_plan, self.starts_batch);
  }
  bool operator==(const Descriptor&) const = default;
};

/// Descriptors never change once submitted, so threads and tables share them.
using SharedDescriptor = std::shared_ptr<const Descriptor>;

/// Hash and equality of the key by which operations of different ranks are matched: the set, name
/// and kind, and for send_recv the sender and receiver. All unnamed collectives that move data
/// share one key per set, so they match in the order of submission. So do all collectives of a
/// group.
struct PairingKey {
  std::size_t operator()(const SharedDescriptor& descriptor) const;
  bool operator()(const SharedDescriptor& left, const SharedDescriptor& right) const;
};

}  // namespace roundel
