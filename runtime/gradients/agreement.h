#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/wire.h"
#include "runtime/engine.h"
#include "runtime/gradients/buckets.h"

namespace roundel::gradients {

/// The lowest and the highest value that any rank gave.
struct Range {
  std::int64_t lowest = 0;
  std::int64_t highest = 0;

  [[nodiscard]] bool is_same() const { return lowest == highest; }
};

/// What a rank has in a round. Ranks gather this only if the round is not like the ones before.
struct RankDetails {
  struct Gradient {
    std::string name;
    Form form;
    static auto fields(auto& self) { return std::tie(self.name, self.form); }
  };

  Rank rank = 0;
  /// In the order in which they became ready.
  std::vector<Gradient> gradients;
  std::vector<std::uint64_t> full_buckets;
  std::vector<std::uint64_t> outdated_buckets;

  static auto fields(auto& self) {
    return std::tie(self.rank, self.gradients, self.full_buckets, self.outdated_buckets);
  }
};

/// The small CPU collectives through which the members of a process set agree on a round.
class Agreement {
 public:
  /// Errors and stall warnings call the operations `name`.
  Agreement(Engine& engine, const SharedSet& set, const std::string& name, Timeout timeout)
      : engine_(engine), set_(set), name_(name), timeout_(timeout) {}

  /// Returns the range of each value, with one allreduce.
  [[nodiscard]] std::vector<Range> compare(std::span<const std::int64_t> values) const;

  /// Returns the values of the members that have not joined, in rank order.
  template <typename Value>
  [[nodiscard]] std::vector<Value> gather(const Value& own) const {
    const wire::Bytes bytes = gather_bytes(wire::encode(own));
    std::vector<Value> values;
    for (wire::Reader in(bytes); !in.empty();) values.push_back(in.read<Value>());
    return values;
  }

  /// Starts to add up the members' `count`, which must stay alive until the operation is done.
  [[nodiscard]] OperationId start_sum(std::int64_t& count) const;

 private:
  [[nodiscard]] wire::Bytes gather_bytes(wire::Bytes own) const;
  [[nodiscard]] Task make_task(Kind kind, ReduceOp op, void* data, const TensorType& type) const;

  Engine& engine_;
  const SharedSet& set_;
  const std::string& name_;
  Timeout timeout_;
};

}  // namespace roundel::gradients
