#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/cuda/scan.h"
#include "runtime/gradients/agreement.h"

namespace roundel::gradients {

/// Finds the ranks that caused a reduced gradient to be NaN or infinite. Not thread-safe.
///
/// A rank tests its gradients before they are reduced. A sum can only overflow if some rank's input
/// is near the limit, so only such a rank tests the result too, and a healthy round reads each
/// gradient once. On a GPU, both are always tested, and the answer is read some rounds later.
///
/// In each round, call `add_input` for each gradient, compare `words` across the ranks, reduce,
/// and call `add_output` for each gradient and then `end_round`.
class FiniteCheck {
 public:
  /// Each word counts the rounds back to the oldest such record, inclusive, or is 0 without one.
  enum Word : std::uint8_t { kSuspectRounds, kUnreadRounds, kWordCount };

  /// A gradient, in host memory unless a stream is given with it.
  struct Tensor {
    std::string_view name;
    const TensorType& type;
    const TensorView& view;
  };
  struct GpuStream {
    int gpu = 0;
    void* stream = nullptr;
  };

  /// Returns how often a value must be able to double, for its reduction to be sure to be finite.
  static int headroom_for(const Reduction& reduction, std::size_t members);

  void add_input(const Tensor& gradient, int headroom);
  void add_output(const Tensor& gradient);
  /// Whether `add_output` has anything to test in this round.
  [[nodiscard]] bool has_suspects() const {
    return !records_.empty() && records_.back().round == round_ &&
           !records_.back().suspects.empty();
  }
  /// Does both for the values of a sparse gradient, which are gathered unchanged.
  void add_gathered(const Tensor& values);
  /// These two enqueue the tests on the stream, which must be the same throughout a round. They
  /// take all the round's gradients so far, and skip those that they have had.
  void add_inputs(Engine& engine, std::span<const Tensor> gradients, GpuStream where);
  void add_outputs(std::span<const Tensor> gradients);

  [[nodiscard]] std::array<std::int64_t, kWordCount> words();
  /// Takes the range of each word. If it shows that a rank has something to tell, this gathers it.
  void end_round(Engine& engine, const Agreement& agreement, std::span<const Range> ranges);
  /// Forgets the rounds that have not been reported.
  void clear();
  /// Ends the run of bad steps, so that the next one is reported.
  void rearm() { run_.reset(); }

  /// Assigns the rounds since the last call to this step. Returns an error for a step whose
  /// gradients were not finite, unless a loss scaler skips it and soon recovers. When the mode is
  /// `warn`, only the first of a run of such steps gets one.
  std::optional<Error> end_step(std::int64_t step, bool is_loss_scaled, GuardMode mode);

 private:
  /// What one rank has found in one round.
  struct Verdict {
    Rank rank = 0;
    /// The number of rounds since then. Ranks that have joined count rounds differently.
    std::int64_t age = 0;
    /// The first gradient whose result was not finite.
    std::string result;
    /// The first of those for which this rank's own input was not finite either, or empty.
    std::string input;

    static auto fields(auto& self) {
      return std::tie(self.rank, self.age, self.result, self.input);
    }
  };

  /// A round that is suspect, or whose scan has not been read yet.
  struct Record {
    std::int64_t round = 0;
    /// In host memory: the suspect gradients, and whether their inputs were finite.
    std::map<std::string, bool, std::less<>> suspects;
    std::unique_ptr<cuda::Scan> scan;
    /// The names of the scan's inputs, which its outputs follow in the same order.
    std::vector<std::string> scanned;
    Verdict verdict;

    void add_bad_result(std::string_view name, bool was_input_finite);
    void read_scan();
  };

  struct Finding {
    std::int64_t round = 0;
    Error error;
  };

  struct Step {
    std::int64_t number = 0;
    /// Counts the steps of all optimizers.
    std::int64_t index = 0;
    /// The step's rounds are those before this one.
    std::int64_t end_round = 0;
    bool is_loss_scaled = false;
  };

  /// Steps with bad gradients that have at most one good step between them.
  struct Run {
    Error first;
    std::int64_t last_index = 0;
    std::int64_t length = 1;
    bool is_reported = false;
  };

  Record& current_record();
  std::optional<Error> report(const Step& step, const Error& found, GuardMode mode);
  void add_finding(Engine& engine, std::span<const Verdict> verdicts);

  std::int64_t round_ = 0;
  std::deque<Record> records_;
  std::deque<Finding> findings_;
  /// The latest ones, since a GPU's answer comes late.
  std::deque<Step> steps_;
  std::optional<Run> run_;
};

}  // namespace roundel::gradients
