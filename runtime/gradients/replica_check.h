#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/scan.h"
#include "runtime/gradients/agreement.h"

namespace roundel::gradients {

/// This rank's copy of a parameter.
struct Replica {
  std::string_view name;
  TensorType type;
  TensorView view;
  /// Empty for the CPU.
  std::optional<int> gpu;
  /// The stream on which a parameter on a GPU is up to date.
  void* stream = nullptr;
  /// Whether the caller has already cut out this step's part.
  bool is_part = false;
};

/// What should be the same on all ranks before an optimizer's step.
struct Replicas {
  /// The size of each parameter, which may be outdated. One with 0 is read at every step.
  std::span<const std::size_t> bytes;
  /// Describes a parameter. The result is valid until the next call.
  std::function<const Replica&(std::size_t index)> parameter;
  std::span<const double> learning_rates;
  /// If so, they may still differ at the first step.
  bool is_before_update = false;
};

/// Notices when the ranks' parameters or learning rates differ. Not thread-safe.
///
/// Each step compares one digest of the learning rates and of a rotating part of the parameters.
/// All parameters are compared at the first step, after ranks have missed steps, and to find the
/// first one that differs. A GPU's checksums are compared once all ranks have read them.
class ReplicaCheck {
 public:
  /// The number of steps in which every element is compared. With a prime, each of several models
  /// that take turns at one check is still covered.
  static constexpr std::int64_t kPeriod = 67;

  /// The number of the latest step. The first is 1.
  [[nodiscard]] std::int64_t step() const { return step_; }

  /// All members must call this. They return the same error, unless they name parameters
  /// differently. Unless the mode is `raise`, another error follows only after an init, a reset, or
  /// a whole period without a difference.
  std::optional<Error> check(Engine& engine, const Agreement& agreement, const Replicas& replicas);

 private:
  /// What the ranks compare at each step.
  enum Word : std::uint8_t {
    kStep,
    kRecordCount,
    /// How many of the oldest records this rank has all checksums of.
    kReadCount,
    /// How many of the oldest records are in the digest.
    kOfferedCount,
    kDigest,
    kIsIncomplete,
    kSilentUntil,
    kWordCount,
  };

  /// The checksums of one step.
  struct Record {
    std::int64_t step = 0;
    std::vector<double> learning_rates;
    /// One for each parameter.
    std::vector<std::int64_t> checksums;
    /// Empty unless the checksums cover all of each parameter.
    std::optional<std::vector<std::string>> names;
    std::unique_ptr<cuda::Scan> scan;
    /// The parameter of each of the scan's results.
    std::vector<std::size_t> scanned;
    bool is_incomplete = false;

    /// Returns whether all checksums have come.
    bool read_scan();
    [[nodiscard]] std::int64_t rates_digest() const;
    [[nodiscard]] std::int64_t digest() const;
  };

  /// Why a step is compared a second time.
  enum class Retry : std::uint8_t { none, ranks_missed_steps, part_differs };

  /// Whether the parameters' stream is being captured. A CUDA graph would repeat the scans, but not
  /// the comparison.
  bool is_captured(Engine& engine, const Replicas& replicas) const;
  void restart();
  void add_record(Engine& engine, const Replicas& replicas, bool has_parts);
  Retry compare(Engine& engine, const Agreement& agreement, std::optional<Error>& error);
  static std::optional<Error> explain(Engine& engine, const Agreement& agreement,
                                      const Record& record);

  std::int64_t step_ = 0;
  Epoch epoch_;
  int full_checks_left_ = 1;
  /// Up to this step, a difference counts as the one that has been reported.
  std::int64_t silent_until_ = 0;
  std::deque<Record> records_;
  /// How many of the records all ranks are known to have read from their GPUs.
  std::size_t read_by_all_ = 0;
  /// The parameter that was last seen on a GPU, if any was.
  std::size_t on_gpu_ = 0;
};

}  // namespace roundel::gradients
