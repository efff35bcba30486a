#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/gradients/finite_check.h"
#include "runtime/gradients/schedule.h"

namespace roundel::gradients {

/// One gradient, as the caller hands it over.
struct Gradient {
  std::size_t parameter = 0;
  Form form;
  /// For a sparse gradient, these describe its values, or stay empty.
  TensorType type;
  TensorView input;
  /// Gets the result. It may be `input`.
  TensorView output;
  /// What the finite check calls it, if not by the parameter's name.
  std::string_view label;
  /// Empty for the CPU.
  std::optional<int> gpu;
  /// The stream that produces it.
  void* stream = nullptr;
};

/// A gradient that some rank has, and that this rank has not handed over in dense form.
struct Wanted {
  std::size_t parameter = 0;
  Form form;
};

/// Reduces the gradients of one process set while backward is still producing them.
/// Not thread-safe.
///
/// It works in rounds: any number of calls of `ready`, then `agree`, then `ready` for the wanted
/// gradients, and then `finish`. A gradient without a bucket is negotiated by its own name, and
/// gets a bucket at the end of the round, in the order of arrival. A bucket is sent as soon as it
/// is full. If it fills on only some ranks, the others complete it after `agree`. If it fills on
/// none, its ready gradients are negotiated by name again, and make a bucket of their own.
///
/// So a steady round costs one operation for each bucket, and one allreduce of a few words that
/// shows that the ranks had the same gradients. After any error, call `abandon_round`.
class Reducer : NonMovable {
 public:
  /// Errors and stall warnings call the agreement `name`.
  explicit Reducer(std::string name) : name_(std::move(name)) {}

  /// Abandons the current round, and prepares for rounds on this set. Keeps the buckets, unless the
  /// set is another or the job has been aborted since, which all ranks then see alike.
  void reset(Engine& engine, SharedSet set);
  /// Cancels the round's operations. Aborts the job if other ranks may be waiting for its plans.
  void abandon_round(Engine& engine);

  std::size_t add(std::string_view name, const ParameterOptions& options) {
    finite_check_.rearm();  // A new model may fail for a new reason.
    return table_.add(name, options);
  }
  /// During a round, this takes effect at its end.
  void remove(std::size_t parameter);
  const Parameter& parameter(std::size_t index) { return table_.at(index); }

  void ready(Engine& engine, const Gradient& gradient);
  /// Blocks until all members have called it. Returns the range of each of the caller's `flags`.
  std::vector<Range> agree(Engine& engine, std::span<const std::int64_t> flags, Timeout timeout);
  /// Valid from `agree` until `finish`.
  [[nodiscard]] std::span<const Wanted> wanted() const { return round_.wanted; }
  /// Waits for the reductions. For CUDA gradients, `stream` and the streams that produced them wait
  /// instead of the calling thread.
  void finish(Engine& engine, void* stream, Timeout timeout);

  /// All members call this instead of `finish`, to end a round that cannot succeed. An operation
  /// that only `abandon_round` had cancelled would fail the next call of its name on other ranks.
  void cancel_together(Engine& engine, Timeout timeout);

  FiniteCheck& finite_check() { return finite_check_; }

 private:
  /// Where the result of a compressed gradient goes.
  struct Decompression {
    const Parameter* parameter;
    DType dtype;
    TensorView output;
  };

  struct Round {
    bool has_begun = false;
    /// In the order of arrival.
    std::vector<Parameter*> ready;
    std::vector<Bucket*> full;
    std::vector<OperationId> operations;
    /// Of those operations.
    std::vector<std::string> names;
    std::vector<std::size_t> removed;
    std::vector<Decompression> decompressions;
    /// The CUDA gradients whose inputs `finite_check_` has had, and their outputs.
    std::vector<FiniteCheck::Tensor> tested_inputs;
    std::vector<FiniteCheck::Tensor> tested_outputs;

    std::optional<int> gpu;
    std::vector<void*> producers;
    /// The stream that the reductions of CUDA gradients follow, once the first has been sent.
    std::optional<void*> stream;
    bool is_captured = false;
    /// `CudaBackend::launch_count` at the start, plus this round's own negotiated CUDA operations.
    std::uint64_t expected_launches = 0;

    // The result of `agree`.
    bool is_agreed = false;
    bool has_gradients = false;
    bool has_same_order = false;
    bool is_any_irregular = false;
    std::size_t launches = 0;
    std::vector<Range> finite_ranges;
    std::vector<Wanted> wanted;
    /// The buckets that are full on some rank.
    std::vector<Bucket*> buckets;
    /// The gradients that are sent by name, if they are to get new buckets.
    std::optional<std::vector<Parameter*>> loose;
    std::vector<std::uint64_t> outdated;
  };

  void begin_round(Engine& engine, bool has_gradient);
  void add_producer(Engine& engine, const Parameter& parameter, int gpu, void* stream);
  [[nodiscard]] std::vector<std::int64_t> summarize() const;
  /// Returns an error, on all members alike, if one lacks a parameter that another has.
  std::optional<Error> exchange_details(const Agreement& agreement, Rank rank, bool may_differ);
  /// Launches the schedule's buckets while they are full, and up to `count` even if they are not.
  void launch_scheduled(Engine& engine, std::size_t count = 0);
  void send(Engine& engine, Bucket& bucket);
  void submit(Engine& engine, std::span<Parameter* const> parameters, SharedDescriptor descriptor);
  Work make_work(Engine& engine, std::span<Parameter* const> parameters);
  void compress(Parameter& parameter, DType dtype);
  void test_outputs();
  void test_on_gpu(Engine& engine, std::span<Parameter* const> parameters, const GpuWork& work);
  void wait_for_all(Engine& engine, Timeout timeout);
  void join_streams(Engine& engine, std::optional<void*> stream);
  void learn(Engine& engine);
  void end_round();

  std::string name_;
  SharedSet set_;
  Epoch epoch_;
  BucketTable table_;
  Schedule schedule_;
  FiniteCheck finite_check_;
  /// Whether the ranks have had different gradients, or this rank has run other CUDA operations
  /// during a round, as SyncBatchNorm does. In such a round a plan's kernel may wait for another
  /// rank's host, which may in turn wait for its whole GPU. So buckets stay negotiated from then
  /// on.
  bool is_irregular_ = false;
  Round round_;
};

}  // namespace roundel::gradients
