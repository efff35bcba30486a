#include "runtime/gradients/reducer.h"

#include <algorithm>
#include <array>
#include <boost/container_hash/hash.hpp>
#include <iterator>
#include <map>
#include <unordered_map>
#include <utility>

#include "runtime/checks.h"
#include "runtime/gradients/cast.h"

namespace roundel::gradients {
namespace {

/// The reducer's own words in the allreduce of `agree`. Those of the finite check follow them, and
/// then the caller's flags.
enum Word : std::uint8_t {
  kGradientCount,
  kGradientDigest,
  kBucketDigest,
  kOrderDigest,
  kHasLoose,
  kLaunches,
  kIsCaptured,
  kIsIrregular,
  kWordCount,
};

void ignore_error(const std::function<void()>& call) try {
  call();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

bool is_dense(const Parameter& parameter) {
  return parameter.form && parameter.form->sparse_dimensions == 0;
}

bool tests_gradients(const Engine& engine) {
  return engine.job().settings.finite_check != GuardMode::off;
}

std::string_view label_of(const Parameter& parameter) {
  return parameter.label.empty() ? parameter.name : parameter.label;
}

std::size_t count_elements(const TensorType& type) {
  return type.bytes() / size_of(type.dtype);
}

bool is_on_gpu(const Bucket* bucket) {
  return bucket->descriptor->device == Device::cuda;
}

/// The gradients that any rank has.
struct Union {
  /// In the order of the lowest rank that has each, with the form that all ranks will use.
  std::vector<std::pair<Parameter*, Form>> gradients;
  /// The first name that this rank has no parameter for, or empty.
  std::string unknown;
};

Union unite(std::span<const RankDetails> everyone, BucketTable& table) {
  Union all;
  std::unordered_map<const Parameter*, std::size_t> position_of;
  for (const RankDetails& details : everyone) {
    for (const auto& [name, form] : details.gradients) {
      Parameter* const parameter = table.find(name);
      if (parameter == nullptr) {
        if (all.unknown.empty()) all.unknown = name;
        continue;
      }
      const auto [found, is_new] = position_of.try_emplace(parameter, all.gradients.size());
      if (is_new) all.gradients.emplace_back(parameter, form);
      Form& agreed = all.gradients[found->second].second;
      agreed = {std::min(agreed.sparse_dimensions, form.sparse_dimensions),
                agreed.is_increment && form.is_increment};
    }
  }
  return all;
}

/// Returns the same error on all members if any of them lacks a parameter that another has.
/// `unknown` is the first such name on this rank, or empty.
std::optional<Error> check_known(const Agreement& agreement, Rank own_rank,
                                 const std::string& unknown) {
  for (const auto& lacking : agreement.gather(std::map<Rank, std::string>{{own_rank, unknown}})) {
    const auto& [rank, name] = *lacking.begin();
    if (name.empty()) continue;
    const Error error(ErrorCode::mismatch,
                      concat("the parameters differ: rank ", rank, " does not have it. All ranks ",
                             "must make the same optimizers in the same order"),
                      {rank});
    return error.about(concat("gradient \"", name, "\""), name);
  }
  return std::nullopt;
}

}  // namespace

void Reducer::reset(Engine& engine, SharedSet set) {
  abandon_round(engine);
  const Epoch epoch = engine.epoch();
  if (epoch != epoch_ || !set_ || set->id != set_->id) {
    schedule_.clear();
    table_.clear();
    is_irregular_ = false;
  }
  epoch_ = epoch;
  set_ = std::move(set);
}

void Reducer::abandon_round(Engine& engine) {
  const Epoch epoch = engine.epoch();
  if (epoch.generation != epoch_.generation) {
    // These belonged to an engine that has been shut down.
    round_.operations.clear();
    round_.stream.reset();
    schedule_ = {};
  }
  if (epoch == epoch_ && !round_.is_captured &&
      std::max(schedule_.launched(), round_.launches) != 0) {
    engine.abort("a reduction of gradients failed after some had been launched");
  }
  // The caller has had the round's first error already.
  ignore_error([&] { wait_for_all(engine, Duration()); });
  ignore_error([&] { join_streams(engine, std::nullopt); });
  ignore_error([&] { schedule_.await_count(engine, Duration()); });
  if (round_.has_begun || epoch != epoch_) finite_check_.clear();
  end_round();
}

void Reducer::remove(std::size_t parameter) {
  table_.at(parameter);
  round_.has_begun ? round_.removed.push_back(parameter) : table_.remove(parameter);
}

void Reducer::ready(Engine& engine, const Gradient& gradient) {
  begin_round(engine, /*has_gradient=*/true);
  Parameter& parameter = table_.at(gradient.parameter);
  if (round_.is_agreed ? is_dense(parameter) : parameter.form.has_value()) {
    throw invalid_argument("gradient \"", parameter.name, "\" is ready twice in one round");
  }
  if (!parameter.form) round_.ready.push_back(&parameter);
  parameter.form = gradient.form;
  if (!gradient.label.empty()) parameter.label = gradient.label;
  const bool is_tested_on_host = !gradient.gpu && tests_gradients(engine);
  if (!is_dense(parameter)) {
    if (is_tested_on_host && gradient.input.run() != 0) {
      finite_check_.add_gathered({label_of(parameter), gradient.type, gradient.input});
    }
    return;
  }

  parameter.type = gradient.type;
  parameter.input = gradient.input;
  parameter.output = gradient.output;
  parameter.device = gradient.gpu ? Device::cuda : Device::cpu;
  if (const auto dtype = parameter.options.compression) compress(parameter, *dtype);
  if (is_tested_on_host) {
    finite_check_.add_input({label_of(parameter), parameter.type, parameter.input},
                            FiniteCheck::headroom_for(parameter.options.reduction, set_->size()));
  }
  if (gradient.gpu) add_producer(engine, parameter, *gradient.gpu, gradient.stream);
  // After the agreement, `finish` sends everything.
  if (round_.is_agreed) return;

  Bucket* const bucket = parameter.bucket;
  if (bucket != nullptr) {
    bucket->prefetch_after(parameter);
    if (bucket->fits(parameter)) ++bucket->ready;
    if (!bucket->is_full()) return;
    round_.full.push_back(bucket);
  }
  // Under a schedule, everything else waits for `finish`. Among the plans, a negotiated operation
  // could have another place on each rank, and deadlock.
  if (gradient.gpu && schedule_.is_in_force(engine)) return launch_scheduled(engine);
  bucket != nullptr ? send(engine, *bucket) : submit(engine, std::array{&parameter}, nullptr);
}

std::vector<Range> Reducer::agree(Engine& engine, std::span<const std::int64_t> flags,
                                  Timeout timeout) {
  begin_round(engine, /*has_gradient=*/false);
  if (round_.is_agreed) throw invalid_argument("the ranks have agreed on this round already");
  schedule_.await_count(engine, timeout);
  launch_scheduled(engine);

  std::vector<std::int64_t> words = summarize();
  std::ranges::copy(finite_check_.words(), std::back_inserter(words));
  words.insert(words.end(), flags.begin(), flags.end());
  const Agreement agreement(engine, set_, name_, timeout);
  std::vector<Range> ranges = agreement.compare(words);

  round_.is_agreed = true;
  round_.has_gradients = ranges[kGradientCount].highest != 0;
  round_.launches = static_cast<std::size_t>(ranges[kLaunches].highest);
  round_.is_any_irregular = ranges[kIsIrregular].highest != 0;
  if (!ranges[kBucketDigest].is_same()) {
    engine.abort("the ranks' gradient buckets differ, because only some finished an earlier step");
    engine.check_accepts_requests();
  }
  if (!ranges[kIsCaptured].is_same()) {
    throw Error(ErrorCode::mismatch,
                "only some ranks are capturing their gradients' reduction in a CUDA graph");
  }

  const bool is_same = ranges[kGradientDigest].is_same();
  is_irregular_ |= !is_same && schedule_.has_everyone();
  const bool is_steady = is_same && ranges[kHasLoose].highest == 0;
  round_.has_same_order = is_steady && ranges[kOrderDigest].is_same();
  if (is_steady) {
    round_.buckets = round_.full;
    for (const Parameter* each : round_.ready) {
      if (each->form && !is_dense(*each)) round_.wanted.push_back({each->index, *each->form});
    }
  } else if (const auto error = exchange_details(agreement, engine.placement().rank, !is_same)) {
    cancel_together(engine, timeout);
    throw Error(*error);
  }
  const auto first_flag = ranges.end() - std::ssize(flags);
  round_.finite_ranges.assign(ranges.begin() + kWordCount, first_flag);
  ranges.erase(ranges.begin(), first_flag);
  return ranges;
}

void Reducer::finish(Engine& engine, void* stream, Timeout timeout) {
  if (!round_.is_agreed) throw invalid_argument("the ranks have not agreed on this round yet");
  for (const auto& [index, form] : round_.wanted) {
    if (form.sparse_dimensions != 0 || is_dense(table_.at(index))) continue;
    throw invalid_argument("gradient \"", table_.at(index).name, "\" is wanted, but is not ready");
  }
  launch_scheduled(engine, round_.launches);
  for (Bucket* bucket : round_.buckets) send(engine, *bucket);
  for (Parameter* each : round_.ready) {
    if (is_dense(*each) && !each->is_sent) submit(engine, std::array{each}, nullptr);
  }
  wait_for_all(engine, timeout);
  test_outputs();
  for (const auto& [each, dtype, output] : round_.decompressions) {
    cast(each->output, each->type.dtype, output, dtype, count_elements(each->type));
  }
  join_streams(engine, stream);
  finite_check_.end_round(engine, Agreement(engine, set_, name_, timeout), round_.finite_ranges);
  learn(engine);
  end_round();
}

void Reducer::cancel_together(Engine& engine, Timeout timeout) {
  if (!round_.is_agreed) throw invalid_argument("the ranks have not agreed on this round yet");
  // Calling the others' operations with another tensor fails them on all ranks at once.
  std::map<std::string, std::int64_t> placeholders;
  for (const auto& names : Agreement(engine, set_, name_, timeout).gather(round_.names)) {
    for (const std::string& name : names) placeholders.emplace(name, 0);
  }
  for (const std::string& name : round_.names) placeholders.erase(name);
  std::optional<Error> failure;
  try {
    for (auto& [name, number] : placeholders) {
      round_.operations.push_back(Agreement(engine, set_, name, timeout).start_sum(number));
    }
    wait_for_all(engine, timeout);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::mismatch) failure = error;
  }
  abandon_round(engine);
  if (failure) throw Error(*failure);
}

void Reducer::begin_round(Engine& engine, bool has_gradient) {
  if (round_.has_begun) return;
  if (engine.epoch() != epoch_) {
    engine.check_accepts_requests();
    reset(engine, engine.find_set(set_->public_id));
  }
  if (table_.has_cuda_buckets()) schedule_.begin_round(engine, set_, name_, has_gradient);
  round_.has_begun = true;
  round_.expected_launches = engine.cuda().launch_count();
}

void Reducer::add_producer(Engine& engine, const Parameter& parameter, int gpu, void* stream) {
  if (round_.gpu.value_or(gpu) != gpu) {
    throw invalid_argument("gradient \"", parameter.name, "\" is on GPU ", gpu,
                           ", and others are not. A rank has one GPU");
  }
  round_.gpu = gpu;
  if (std::ranges::count(round_.producers, stream) != 0) return;
  round_.producers.push_back(stream);
  round_.is_captured |= engine.cuda().is_capturing({.ordinal = gpu, .stream = stream});
}

std::vector<std::int64_t> Reducer::summarize() const {
  std::size_t gradients = 0;
  bool has_loose = false;
  for (const Parameter* each : round_.ready) {
    const auto [sparse_dimensions, is_increment] = each->form.value_or(Form());
    const bool is_loose = is_dense(*each) && (each->bucket == nullptr || !each->bucket->is_full());
    std::size_t hash = each->name_hash;
    boost::hash_combine(hash, 4 * sparse_dimensions + (is_increment ? 2 : 0) + (is_loose ? 1 : 0));
    gradients += hash;  // A sum does not depend on the order.
    has_loose |= is_loose;
  }
  std::size_t order = 0;
  for (const Bucket* bucket : round_.full) {
    if (is_on_gpu(bucket)) boost::hash_combine(order, bucket->id);
  }

  std::vector<std::int64_t> words(kWordCount);
  words[kGradientCount] = std::ssize(round_.ready);
  words[kGradientDigest] = static_cast<std::int64_t>(gradients);
  words[kBucketDigest] = static_cast<std::int64_t>(table_.digest());
  words[kOrderDigest] = static_cast<std::int64_t>(order);
  words[kHasLoose] = has_loose ? 1 : 0;
  words[kLaunches] = static_cast<std::int64_t>(schedule_.launched());
  words[kIsCaptured] = round_.is_captured ? 1 : 0;
  words[kIsIrregular] = is_irregular_ ? 1 : 0;
  return words;
}

std::optional<Error> Reducer::exchange_details(const Agreement& agreement, Rank rank,
                                               bool may_differ) {
  RankDetails own{.rank = rank, .outdated_buckets = table_.outdated()};
  for (const Parameter* each : round_.ready) {
    own.gradients.push_back({each->name, each->form.value_or(Form())});
  }
  for (const Bucket* bucket : round_.full) own.full_buckets.push_back(bucket->id);
  const std::vector<RankDetails> everyone = agreement.gather(own);

  const auto [gradients, unknown] = unite(everyone, table_);
  if (auto error = may_differ ? check_known(agreement, rank, unknown) : std::nullopt) return error;
  for (const RankDetails& details : everyone) {
    for (const std::uint64_t id : details.full_buckets) {
      Bucket* const bucket = table_.find(id);
      if (bucket == nullptr) throw wire::malformed("a rank has an unknown bucket");
      if (std::ranges::count(round_.buckets, bucket) == 0) round_.buckets.push_back(bucket);
    }
    std::ranges::copy(details.outdated_buckets, std::back_inserter(round_.outdated));
  }

  std::vector<Parameter*> loose;
  for (const auto& [parameter, form] : gradients) {
    if (!is_dense(*parameter)) round_.wanted.push_back({parameter->index, form});
    const bool is_in_bucket = std::ranges::count(round_.buckets, parameter->bucket) != 0;
    if (form.sparse_dimensions == 0 && !is_in_bucket) loose.push_back(parameter);
  }
  // A member that has joined does not see this round, and must keep the same buckets.
  if (everyone.size() == set_->size() && !loose.empty()) round_.loose = std::move(loose);
  return std::nullopt;
}

void Reducer::launch_scheduled(Engine& engine, std::size_t count) {
  while (Bucket* const bucket = schedule_.next()) {
    if (round_.is_agreed ? schedule_.launched() >= count : !bucket->is_full()) return;
    const auto fits = [&](const Parameter* member) { return bucket->fits(*member); };
    if (!bucket->plan || !std::ranges::all_of(bucket->members, fits)) {
      throw bucket->descriptor->with_label(
          invalid_argument("a gradient has changed its type or device on this rank alone"));
    }
    Work work = make_work(engine, bucket->members);
    schedule_.mark_launched();
    bucket->is_sent = true;
    engine.launch(*bucket->plan, work);
  }
}

void Reducer::send(Engine& engine, Bucket& bucket) {
  if (std::exchange(bucket.is_sent, true)) return;
  // If a type differs on this rank, a new descriptor lets the coordinator name it.
  const auto fits = [&](const Parameter* member) { return bucket.fits(*member); };
  const bool is_as_expected = bucket.is_full() || std::ranges::all_of(bucket.members, fits);
  submit(engine, bucket.members, is_as_expected ? bucket.descriptor : nullptr);
}

void Reducer::submit(Engine& engine, std::span<Parameter* const> parameters,
                     SharedDescriptor descriptor) {
  if (!descriptor) {
    Descriptor made = describe(parameters, set_->id);
    try {
      check_operation(made, *set_, engine.placement().rank, /*equal_splits=*/false);
    } catch (const Error& error) {
      throw made.with_label(error);
    }
    descriptor = std::make_shared<const Descriptor>(std::move(made));
  }
  Task task{set_, make_work(engine, parameters)};
  if (descriptor->device == Device::cuda && !round_.is_captured) ++round_.expected_launches;
  round_.names.push_back(descriptor->name);
  task.work.descriptor = std::move(descriptor);
  round_.operations.push_back(engine.submit(std::move(task), /*released=*/false));
}

Work Reducer::make_work(Engine& engine, std::span<Parameter* const> parameters) {
  Work work;
  work.inputs.reserve(parameters.size());
  work.outputs.reserve(parameters.size());
  for (Parameter* each : parameters) {
    work.inputs.push_back(each->input);
    work.outputs.push_back(each->output);
    each->is_sent = true;
  }
  if (parameters.front()->device == Device::cpu) return work;

  // A stream of its own lets the reduction overlap with the rest of backward.
  const int gpu = round_.gpu.value_or(0);
  if (!round_.stream) round_.stream = engine.cuda().gradient_stream(set_->id, gpu);
  for (void* producer : round_.producers) engine.cuda().order_streams(producer, *round_.stream);
  work.gpu = {.ordinal = gpu, .stream = *round_.stream};
  if (tests_gradients(engine) && !round_.is_captured) test_on_gpu(engine, parameters, work.gpu);
  return work;
}

void Reducer::compress(Parameter& parameter, DType dtype) {
  const DType own = parameter.type.dtype;
  if (own == dtype || !can_cast(own)) return;
  if (parameter.device == Device::cuda) {
    throw invalid_argument("gradient \"", parameter.name,
                           "\" is on a GPU, where the caller must cast it to ", dtype);
  }
  parameter.type.dtype = dtype;
  parameter.compressed.resize(parameter.type.bytes());
  const TensorView copy(parameter.compressed.data(), parameter.type);
  cast(parameter.input, own, copy, dtype, count_elements(parameter.type));
  round_.decompressions.push_back({&parameter, own, std::move(parameter.output)});
  parameter.input = parameter.output = copy;
}

void Reducer::test_outputs() {
  if (!round_.tested_outputs.empty()) finite_check_.add_outputs(round_.tested_outputs);
  if (!finite_check_.has_suspects()) return;
  for (const Parameter* each : round_.ready) {
    if (is_dense(*each) && each->device == Device::cpu) {
      finite_check_.add_output({label_of(*each), each->type, each->output});
    }
  }
}

void Reducer::test_on_gpu(Engine& engine, std::span<Parameter* const> parameters,
                          const GpuWork& work) {
  for (const Parameter* each : parameters) {
    if (each->device == Device::cuda) {
      round_.tested_inputs.push_back({label_of(*each), each->type, each->input});
      round_.tested_outputs.push_back({label_of(*each), each->type, each->output});
    }
  }
  finite_check_.add_inputs(engine, round_.tested_inputs, {work.ordinal, work.stream});
}

/// Waits for every operation even if one fails, so that nothing writes after this throws.
void Reducer::wait_for_all(Engine& engine, Timeout timeout) {
  std::optional<Error> first_error;
  for (const OperationId id : std::exchange(round_.operations, {})) {
    try {
      round_.stream ? engine.wait_on_stream(id, *round_.stream, timeout) : engine.wait(id, timeout);
    } catch (const Error& error) {
      if (!first_error) first_error = error;
      // After a mismatch, peers still submit the rest. After other errors they may not.
      if (error.code() != ErrorCode::mismatch) timeout = Duration();
    }
  }
  if (first_error) throw Error(*first_error);
}

/// The producers wait too, because a framework reuses a tensor's memory on the stream that made it.
void Reducer::join_streams(Engine& engine, std::optional<void*> stream) {
  if (!round_.stream) return;
  std::vector<void*>& streams = round_.producers;
  if (stream && std::ranges::count(streams, *stream) == 0) streams.push_back(*stream);
  for (void* each : streams) engine.cuda().order_streams(*round_.stream, each);
}

void Reducer::learn(Engine& engine) {
  is_irregular_ |= round_.gpu && engine.cuda().launch_count() > round_.expected_launches;
  if (round_.loose) {
    schedule_.clear();
    return table_.rebuild(*round_.loose, round_.outdated, set_->id);
  }
  if (!round_.has_gradients) return;
  std::vector<Bucket*> order;
  if (round_.has_same_order && !round_.is_any_irregular) {
    std::ranges::copy_if(round_.full, std::back_inserter(order), is_on_gpu);
  }
  schedule_.learn(engine, set_, order, round_.gpu.value_or(0));
}

void Reducer::end_round() {
  const Round ended = std::exchange(round_, {});
  schedule_.end_round();
  for (Parameter* each : ended.ready) {
    each->form.reset();
    each->is_sent = false;
    if (each->bucket == nullptr) continue;
    each->bucket->ready = 0;
    each->bucket->is_sent = false;
  }
  for (const std::size_t parameter : ended.removed) table_.remove(parameter);
}

}  // namespace roundel::gradients
