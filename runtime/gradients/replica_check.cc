#include "runtime/gradients/replica_check.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <numeric>
#include <utility>

#include "ops/kernels/scan.h"

namespace roundel::gradients {
namespace {

/// A scheduler that has missed steps shows in the first of these, and its effect in the second.
constexpr int kFullChecksAfterRestart = 2;

/// A period, and time for a GPU's checksums to come.
constexpr std::int64_t kSilentSteps = ReplicaCheck::kPeriod + 16;

/// Cuts the parameters, taken as one run of bytes, into `kPeriod` parts, and returns a step's part.
roundel::Range part_of(std::span<const std::size_t> bytes, std::int64_t step) {
  const std::size_t size = std::reduce(bytes.begin(), bytes.end()) / ReplicaCheck::kPeriod + 1;
  return {size * static_cast<std::size_t>(step % ReplicaCheck::kPeriod), size};
}

/// Returns the bytes of `part` that lie in `parameter`, counted from the start of that.
roundel::Range overlap(roundel::Range part, roundel::Range parameter) {
  const auto within = [&](std::size_t at) {
    return std::clamp(at, parameter.offset, parameter.offset + parameter.size) - parameter.offset;
  };
  return {within(part.offset), within(part.offset + part.size) - within(part.offset)};
}

/// Returns the bytes of the elements that `range` touches. If the tensor has grown beyond
/// `expected_bytes`, the last range includes the rest.
roundel::Range elements_of(roundel::Range range, std::size_t expected_bytes,
                           const TensorType& type) {
  const std::size_t element = size_of(type.dtype);
  const std::size_t begin = range.offset / element * element;
  const std::size_t end = range.offset + range.size;
  const std::size_t size =
      end == expected_bytes ? type.bytes() : count_parts(end, element) * element - begin;
  return roundel::Range{0, type.bytes()}.part(begin, size);
}

Error differences(Engine& engine, const Agreement& agreement, std::string_view what,
                  const std::string& own_value) {
  std::vector<Rank> ranks;
  std::vector<std::string> values;
  for (const auto& entry :
       agreement.gather(std::map<Rank, std::string>{{engine.placement().rank, own_value}})) {
    ranks.push_back(entry.begin()->first);
    values.push_back(entry.begin()->second);
  }
  auto [description, minority] = engine.job().topology.describe_mismatch(ranks, values);
  return {ErrorCode::mismatch, concat(escape_controls(what), ": ", description), minority};
}

}  // namespace

std::optional<Error> ReplicaCheck::check(Engine& engine, const Agreement& agreement,
                                         const Replicas& replicas) {
  if (engine.job().settings.replica_check == GuardMode::off || is_captured(engine, replicas)) {
    ++step_;
    return std::nullopt;
  }
  if (const Epoch epoch = engine.epoch(); std::exchange(epoch_, epoch) != epoch && step_ != 0) {
    restart();
    silent_until_ = 0;
  }
  ++step_;
  std::optional<Error> error;
  add_record(engine, replicas, /*has_parts=*/true);
  if (const Retry retry = compare(engine, agreement, error); retry != Retry::none) {
    // A caller that has missed steps has cut out another step's part.
    add_record(engine, replicas, retry != Retry::ranks_missed_steps);
    compare(engine, agreement, error);
  }
  if (error && engine.job().settings.replica_check != GuardMode::raise)
    silent_until_ = step_ + kSilentSteps;
  return error;
}

bool ReplicaCheck::is_captured(Engine& engine, const Replicas& replicas) const {
  const roundel::Range all{0, replicas.bytes.size()};
  const auto [first, count] =
      full_checks_left_ > 0 || on_gpu_ >= all.size ? all : all.part(on_gpu_, 1);
  for (std::size_t i = first; i < first + count; ++i) {
    const Replica& each = replicas.parameter(i);
    if (each.gpu) return engine.cuda().is_capturing({.ordinal = *each.gpu, .stream = each.stream});
  }
  return false;
}

void ReplicaCheck::restart() {
  records_.clear();
  read_by_all_ = 0;
  full_checks_left_ = kFullChecksAfterRestart;
}

void ReplicaCheck::add_record(Engine& engine, const Replicas& replicas, bool has_parts) {
  if (step_ == 1 && replicas.is_before_update) return;
  const bool is_full = full_checks_left_ > 0;
  if (is_full) --full_checks_left_;
  Record record{.step = step_,
                .learning_rates = {replicas.learning_rates.begin(), replicas.learning_rates.end()},
                .checksums = std::vector<std::int64_t>(replicas.bytes.size())};
  if (is_full) record.names.emplace();

  const roundel::Range part = part_of(replicas.bytes, step_);
  for (std::size_t i = 0, start = 0; i < replicas.bytes.size(); start += replicas.bytes[i++]) {
    const std::size_t bytes = replicas.bytes[i];
    const roundel::Range due = is_full ? roundel::Range{0, bytes} : overlap(part, {start, bytes});
    if (due.size == 0 && bytes != 0) continue;
    const auto& [name, type, view, gpu, stream, is_part] = replicas.parameter(i);
    if (record.names) record.names->emplace_back(name);
    const roundel::Range range = elements_of(due, bytes, type);
    if (range.size == 0 || (is_part && !has_parts)) continue;
    if (gpu) {
      on_gpu_ = i;
      engine.cuda().validate(*gpu, view, type.dtype);
      if (!record.scan) record.scan = engine.cuda().begin_scan(*gpu, stream);
      record.scan->add_checksum(view, type.dtype, range);
      record.scanned.push_back(i);
    } else {
      record.checksums[i] = static_cast<std::int64_t>(
          kernels::checksum(view, range.offset, range.offset + range.size));
    }
  }
  if (record.scan) record.scan->close();
  records_.push_back(std::move(record));
}

ReplicaCheck::Retry ReplicaCheck::compare(Engine& engine, const Agreement& agreement,
                                          std::optional<Error>& error) {
  std::array<std::int64_t, kWordCount> words{};
  words[kStep] = step_;
  words[kRecordCount] = std::ssize(records_);
  words[kReadCount] = std::ranges::find_if_not(records_, &Record::read_scan) - records_.begin();
  words[kSilentUntil] = silent_until_;
  // Stop after a full record, because only one can be explained.
  std::size_t offered = 0;
  std::size_t digest = 0;
  for (const Record& record : records_) {
    if (offered >= read_by_all_ && !record.scanned.empty()) break;
    ++offered;
    boost::hash_combine(digest, record.digest());
    words[kIsIncomplete] |= record.is_incomplete ? 1 : 0;
    if (record.names) break;
  }
  words[kOfferedCount] = static_cast<std::int64_t>(offered);
  words[kDigest] = static_cast<std::int64_t>(digest);

  const std::vector<Range> ranges = agreement.compare(words);
  step_ = ranges[kStep].highest;
  silent_until_ = ranges[kSilentUntil].highest;
  if (!ranges[kStep].is_same() || !ranges[kRecordCount].is_same() ||
      !ranges[kOfferedCount].is_same()) {
    restart();
    return Retry::ranks_missed_steps;
  }

  bool differs = !ranges[kDigest].is_same() && ranges[kIsIncomplete].highest == 0;
  if (differs && step_ <= silent_until_) {
    silent_until_ = step_ + kSilentSteps;
    differs = false;
  }
  const bool is_full = offered != 0 && records_[offered - 1].names;
  if (differs && is_full) error = explain(engine, agreement, records_[offered - 1]);
  records_.erase(records_.begin(), records_.begin() + static_cast<std::ptrdiff_t>(offered));
  read_by_all_ = static_cast<std::size_t>(ranges[kReadCount].lowest) - offered;
  if (!differs || is_full) return Retry::none;
  full_checks_left_ = std::max(full_checks_left_, 1);
  return Retry::part_differs;
}

std::optional<Error> ReplicaCheck::explain(Engine& engine, const Agreement& agreement,
                                           const Record& record) {
  const std::string step = concat("step ", record.step);
  const std::vector<double>& rates = record.learning_rates;
  const auto is_different = [](const Range& range) { return !range.is_same(); };
  const std::array sizes{std::ssize(record.checksums), record.rates_digest()};
  const std::vector<Range> ranges = agreement.compare(sizes);
  if (is_different(ranges[0])) {
    return differences(engine, agreement, "the numbers of parameters differ", to_text(sizes[0]))
        .about(step, "");
  }
  if (is_different(ranges[1])) {
    const std::string value = rates.size() == 1 ? to_text(rates.front()) : bracketed(rates);
    return differences(engine, agreement, "the learning rates differ", value).about(step, "");
  }

  const std::vector<Range> checksums = agreement.compare(record.checksums);
  const auto first = std::ranges::find_if(checksums, is_different);
  if (first == checksums.end() || !record.names) return std::nullopt;
  const auto index = static_cast<std::size_t>(first - checksums.begin());
  const std::string& name = record.names->at(index);
  const auto others = std::ranges::count_if(checksums, is_different) - 1;
  const std::string what = concat("replicas of \"", name, "\"",
                                  others == 0 ? "" : concat(" and ", others, " more"), " differ");
  const auto short_checksum = static_cast<std::uint32_t>(record.checksums[index]);
  return differences(engine, agreement, what, concat("checksum ", short_checksum))
      .about(step, name);
}

bool ReplicaCheck::Record::read_scan() {
  if (!scan) return true;
  if (!scan->is_done()) return false;
  const auto results = std::exchange(scan, nullptr)->results();
  is_incomplete = !results;
  for (std::size_t i = 0; results && i < scanned.size(); ++i) {
    checksums[scanned[i]] = static_cast<std::int64_t>(results->at(i));
  }
  return true;
}

std::int64_t ReplicaCheck::Record::rates_digest() const {
  return static_cast<std::int64_t>(boost::hash_value(learning_rates));
}

std::int64_t ReplicaCheck::Record::digest() const {
  return rates_digest() ^ static_cast<std::int64_t>(boost::hash_value(checksums));
}

}  // namespace roundel::gradients
