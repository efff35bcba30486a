#include "runtime/gradients/finite_check.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ops/kernels/scan.h"

namespace roundel::gradients {
namespace {

/// Bounds the steps that are remembered, and the findings of a program that takes no steps.
constexpr std::size_t kMaxKept = 256;
constexpr std::int64_t kFiniteStepsToRearm = 2;
/// A scaler halves its factor at each step that it skips, and starts far below 2 to this power.
constexpr std::int64_t kMaxScalerSkips = 64;
/// More than any exponent can grow, so that every result is tested.
constexpr int kUnboundedHeadroom = 4096;

}  // namespace

int FiniteCheck::headroom_for(const Reduction& reduction, std::size_t members) {
  if (reduction.op == ReduceOp::product) return kUnboundedHeadroom;
  const auto doublings = [](double factor) {
    return std::min(std::ilogb(std::max(std::abs(factor), 1.0)), kUnboundedHeadroom) + 1;
  };
  return doublings(static_cast<double>(members)) + doublings(reduction.prescale) +
         doublings(reduction.postscale);
}

void FiniteCheck::add_input(const Tensor& gradient, int headroom) {
  if (kernels::is_finite(gradient.view, gradient.type, headroom)) return;
  current_record().suspects.emplace(gradient.name,
                                    kernels::is_finite(gradient.view, gradient.type));
}

void FiniteCheck::add_output(const Tensor& gradient) {
  if (!has_suspects()) return;
  Record& record = records_.back();
  const auto suspect = record.suspects.find(gradient.name);
  if (suspect == record.suspects.end() || kernels::is_finite(gradient.view, gradient.type)) return;
  record.add_bad_result(gradient.name, suspect->second);
}

void FiniteCheck::add_gathered(const Tensor& values) {
  if (kernels::is_finite(values.view, values.type)) return;
  current_record().add_bad_result(values.name, /*was_input_finite=*/false);
}

void FiniteCheck::add_inputs(Engine& engine, std::span<const Tensor> gradients, GpuStream where) {
  Record& record = current_record();
  if (!record.scan) record.scan = engine.cuda().begin_scan(where.gpu, where.stream);
  for (const Tensor& gradient : gradients.subspan(record.scanned.size())) {
    engine.cuda().validate(where.gpu, gradient.view, gradient.type.dtype);
    record.scan->add_finite_test(gradient.view, gradient.type);
    record.scanned.emplace_back(gradient.name);
  }
  record.scan->flush();
}

void FiniteCheck::add_outputs(std::span<const Tensor> gradients) {
  cuda::Scan& scan = *records_.back().scan;
  for (const Tensor& gradient : gradients) scan.add_finite_test(gradient.view, gradient.type);
  scan.close();
}

std::array<std::int64_t, FiniteCheck::kWordCount> FiniteCheck::words() {
  for (Record& record : records_) {
    if (record.scan && record.scan->is_done()) record.read_scan();
  }
  std::erase_if(records_, [this](const Record& record) {
    return record.round != round_ && !record.scan && record.verdict.result.empty();
  });
  std::array<std::int64_t, kWordCount> words{};
  for (const Record& record : records_) {
    std::int64_t& word = words.at(record.scan ? kUnreadRounds : kSuspectRounds);
    word = std::max(word, round_ - record.round + 1);
  }
  return words;
}

void FiniteCheck::end_round(Engine& engine, const Agreement& agreement,
                            std::span<const Range> ranges) {
  // Every rank has read its scans of the rounds that are at least this old.
  const std::int64_t min_age = ranges[kUnreadRounds].highest;
  if (ranges[kSuspectRounds].highest > min_age) {
    std::vector<Verdict> own;
    while (!records_.empty() && !records_.front().scan &&
           round_ - records_.front().round >= min_age) {
      Verdict& verdict = records_.front().verdict;
      verdict.rank = engine.placement().rank;
      verdict.age = round_ - records_.front().round;
      if (!verdict.result.empty()) own.push_back(std::move(verdict));
      records_.pop_front();
    }
    std::map<std::int64_t, std::vector<Verdict>, std::greater<>> by_age;
    for (const std::vector<Verdict>& verdicts : agreement.gather(own)) {
      for (const Verdict& verdict : verdicts) by_age[verdict.age].push_back(verdict);
    }
    for (const auto& [age, verdicts] : by_age) add_finding(engine, verdicts);
  }
  ++round_;
}

void FiniteCheck::clear() {
  records_.clear();
  findings_.clear();
}

std::optional<Error> FiniteCheck::end_step(std::int64_t step, bool is_loss_scaled, GuardMode mode) {
  if (steps_.empty() || steps_.back().end_round != round_) {
    if (steps_.size() == kMaxKept) steps_.pop_front();
    steps_.push_back({.number = step,
                      .index = steps_.empty() ? 0 : steps_.back().index + 1,
                      .end_round = round_,
                      .is_loss_scaled = is_loss_scaled});
  }
  std::optional<Error> error;
  for (; !findings_.empty(); findings_.pop_front()) {
    const auto& [round, found] = findings_.front();
    const Step& its_step = *std::ranges::upper_bound(steps_, round, {}, &Step::end_round);
    const std::optional<Error> reported = report(its_step, found, mode);
    if (!error) error = reported;
  }
  return error;
}

/// Once a NaN is in the weights, every later step has one on all ranks. So only the first step of a
/// run tells the source.
std::optional<Error> FiniteCheck::report(const Step& step, const Error& found, GuardMode mode) {
  const Error error = found.about(concat("step ", step.number), found.name());
  if (!run_ || step.index - run_->last_index > kFiniteStepsToRearm) {
    run_ = {.first = error, .last_index = step.index};
  } else if (std::exchange(run_->last_index, step.index) != step.index) {
    ++run_->length;
  }
  if (!step.is_loss_scaled) {
    const bool is_repeat = std::exchange(run_->is_reported, true) && mode != GuardMode::raise;
    return is_repeat ? std::nullopt : std::optional(error);
  }
  if (run_->length < kMaxScalerSkips || std::exchange(run_->is_reported, true)) return std::nullopt;
  const Error& first = run_->first;
  return Error(first.code(),
               concat(first.what(), ". That has been so for ", run_->length,
                      " steps now, which a loss scaler does not explain"),
               first.ranks());
}

FiniteCheck::Record& FiniteCheck::current_record() {
  if (records_.empty() || records_.back().round != round_) records_.push_back({.round = round_});
  return records_.back();
}

void FiniteCheck::add_finding(Engine& engine, std::span<const Verdict> verdicts) {
  std::vector<Rank> sources;
  std::vector<std::string> source_names;
  std::string name = verdicts.front().result;
  for (const Verdict& verdict : verdicts) {
    if (verdict.input.empty()) continue;
    if (sources.empty()) name = verdict.input;
    sources.push_back(verdict.rank);
    source_names.push_back(engine.job().topology.name(verdict.rank));
  }
  if (engine.recorder().is_active()) engine.recorder().record(profiling::NotFinite{sources});
  if (findings_.size() == kMaxKept) return;

  const std::string cause =
      sources.empty() ? "the sum overflowed, although every rank's own gradient was finite"
                      : concat("before the reduction, gradients were NaN or infinite on ",
                               first_few(source_names));
  const Error error(ErrorCode::not_finite, cause, sources);
  findings_.push_back(
      {.round = round_ - verdicts.front().age,
       .error = error.about(concat("the gradient of \"", name, "\" is not finite"), name)});
}

void FiniteCheck::Record::add_bad_result(std::string_view name, bool was_input_finite) {
  if (verdict.result.empty()) verdict.result = name;
  if (verdict.input.empty() && !was_input_finite) verdict.input = name;
}

void FiniteCheck::Record::read_scan() {
  const auto counts = std::exchange(scan, nullptr)->results();
  for (std::size_t i = 0; counts && i < scanned.size(); ++i) {
    if (counts->at(scanned.size() + i) != 0) add_bad_result(scanned[i], counts->at(i) == 0);
  }
}

}  // namespace roundel::gradients
