#include "runtime/groups.h"

#include <utility>

#include "base/limits.h"

namespace roundel {

AccessTracker::Conflicts Groups::track(const std::shared_ptr<Operation>& operation) {
  const std::scoped_lock lock(mutex_);
  return groups_[operation->set->id].accesses.add(operation);
}

Groups::Repeat Groups::find_repeat(const SharedDescriptor& call, Epoch epoch) {
  const std::scoped_lock lock(mutex_);
  Group& group = groups_[call->set];
  if (std::exchange(group.epoch, epoch) != epoch) group.repeats.clear();
  const auto found = group.repeats.find(call);
  return found != group.repeats.end() ? found->second : Repeat();
}

void Groups::set_repeat(const SharedDescriptor& call, Repeat repeat) {
  const std::scoped_lock lock(mutex_);
  auto& repeats = groups_[call->set].repeats;
  if (repeats.size() < limits::kRepeatedCalls || repeats.contains(call))
    repeats[call] = std::move(repeat);
}

void Groups::add_negotiated(const std::shared_ptr<Operation>& operation) {
  const std::scoped_lock lock(mutex_);
  groups_[operation->set->id].negotiated = operation;
}

std::vector<std::shared_ptr<Operation>> Groups::take_negotiated() {
  std::vector<std::shared_ptr<Operation>> operations;
  const std::scoped_lock lock(mutex_);
  for (auto& [id, group] : groups_) {
    if (group.negotiated) operations.push_back(std::exchange(group.negotiated, nullptr));
  }
  return operations;
}

void Groups::remove(SetId group) {
  const std::scoped_lock lock(mutex_);
  groups_.erase(group);
}

}  // namespace roundel
