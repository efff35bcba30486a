#include "runtime/gradients/schedule.h"

#include <algorithm>
#include <utility>

namespace roundel::gradients {

void Schedule::begin_round(Engine& engine, const SharedSet& set, const std::string& name,
                           bool has_gradient) {
  count_ = has_gradient ? 1 : 0;
  members_ = std::ssize(set->ranks);
  counting_ = Agreement(engine, set, concat("start of the ", name), std::nullopt).start_sum(count_);
}

void Schedule::await_count(Engine& engine, Timeout timeout) {
  if (!counting_) return;
  const OperationId count = *counting_;
  counting_.reset();
  engine.wait(count, timeout);
  has_everyone_ = count_ == members_;
}

void Schedule::end_round() {
  has_everyone_ = false;
  launched_ = 0;
}

bool Schedule::is_in_force(Engine& engine) {
  if (order_.empty()) return false;
  await_count(engine, std::nullopt);
  return has_everyone_;
}

Bucket* Schedule::next() const {
  return has_everyone_ && launched_ < order_.size() ? order_[launched_] : nullptr;
}

void Schedule::learn(Engine& engine, const SharedSet& set, std::span<Bucket* const> order,
                     int gpu) {
  // A member that has joined does not see this round, and must keep the same schedule.
  if (!has_everyone_) return;
  const auto needs_host = [](const Bucket* bucket) {
    return CudaBackend::needs_host(*bucket->descriptor);
  };
  if (!std::ranges::equal(order, candidate_) || std::ranges::any_of(order, needs_host)) {
    candidate_.assign(order.begin(), order.end());
    order_.clear();
    return;
  }
  for (Bucket* bucket : order) {
    if (!bucket->plan)
      bucket->plan = engine.create_plan(set, *bucket->descriptor, gpu, std::nullopt);
  }
  order_ = candidate_;
}

void Schedule::clear() {
  order_.clear();
  candidate_.clear();
}

}  // namespace roundel::gradients
