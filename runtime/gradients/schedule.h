#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/gradients/agreement.h"

namespace roundel::gradients {

/// The order in which a steady step launches its CUDA buckets as plans. Not thread-safe.
///
/// Plans are not negotiated, so all members must launch the same ones in the same order. Every
/// change here therefore depends only on values that the members have agreed on. A rank that is
/// waiting in a join or skips backward launches nothing, so each round starts by counting the
/// members that have gradients. If one is missing, the buckets are negotiated.
class Schedule {
 public:
  /// Starts the count. All members must call this in each round, if the set has CUDA buckets.
  void begin_round(Engine& engine, const SharedSet& set, const std::string& name,
                   bool has_gradient);
  void await_count(Engine& engine, Timeout timeout);
  void end_round();

  /// Whether the count has shown that every member has gradients in this round.
  [[nodiscard]] bool has_everyone() const { return has_everyone_; }
  /// Whether this round launches plans. This waits for the count rather than poll it, so that ranks
  /// with the same backward pass launch them at the same points of it.
  bool is_in_force(Engine& engine);
  /// The bucket to launch next, or null if there is none.
  [[nodiscard]] Bucket* next() const;
  void mark_launched() { ++launched_; }
  [[nodiscard]] std::size_t launched() const { return launched_; }

  /// Learns from a round that has ended. `order` has its CUDA buckets if all ranks filled the same
  /// ones in the same order, and nothing else; otherwise it is empty. Once two rounds in a row have
  /// the same order, this creates their plans, which blocks.
  void learn(Engine& engine, const SharedSet& set, std::span<Bucket* const> order, int gpu);
  void clear();

 private:
  std::vector<Bucket*> order_;
  std::vector<Bucket*> candidate_;

  std::optional<OperationId> counting_;
  std::int64_t count_ = 0;
  std::int64_t members_ = 0;
  bool has_everyone_ = false;
  std::size_t launched_ = 0;
};

}  // namespace roundel::gradients
