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
  barrier,
  /// A send and its receive, which run as a broadcast between those two ranks.
  send_recv,
  add_set,
  remove_set,
  reset,
  join,
  last = join,
};

/// The values are those of `roundel_op`, which are Horovod's.
enum class ReduceOp : std::uint8_t { average, sum, adasum, min, max, product, last = product };

/// The values are those of `roundel_device`.
enum class Device : std::uint8_t { cpu, cuda, last = cuda };

std::string to_text(Kind kind);
std::string to_text(ReduceOp op);
std::string to_text(Device device);

/// Whether the root's tensors are copied to the others.
inline bool has_root(Kind kind) {
  return kind == Kind::broadcast || kind == Kind::send_recv;
}

inline bool reduces(Kind kind) {
  return kind == Kind::allreduce || kind == Kind::reducescatter;
}

/// Whether the members' tensors may differ in their first dimension.
inline bool has_uneven_rows(Kind kind) {
  return kind == Kind::allgather || kind == Kind::alltoall;
}

inline bool moves_data(Kind kind) {
  return reduces(kind) || has_uneven_rows(kind) || has_root(kind);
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
  std::vector<TensorType> tensors;
  Device device = Device::cpu;
  Reduction reduction;
  /// For send_recv, the sender.
  Rank root = 0;
  /// alltoall: the rows that go to each member.
  std::vector<std::int64_t> splits;
  /// add_set, remove_set: the ranks of that set. send_recv: its two ranks. Sorted.
  std::vector<Rank> members;
  /// Whether this only creates a plan for the operation, and so has no tensor data.
  bool is_plan = false;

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
                    self.root, self.splits, self.members, self.is_plan);
  }
  bool operator==(const Descriptor&) const = default;
};

/// Descriptors never change once submitted, so threads and tables share them.
using SharedDescriptor = std::shared_ptr<const Descriptor>;

/// Hash and equality of the key by which operations of different ranks are matched: the set, name
/// and kind, and for send_recv the sender and receiver. All unnamed collectives that move data
/// share one key per set, so they match in the order of submission.
struct PairingKey {
  std::size_t operator()(const SharedDescriptor& descriptor) const;
  bool operator()(const SharedDescriptor& left, const SharedDescriptor& right) const;
};

}  // namespace roundel
