#include "runtime/handles.h"

#include <map>

#include "base/limits.h"

namespace roundel {
namespace {

bool holds_name(const Descriptor& descriptor) {
  return !descriptor.name.empty() && !is_group(descriptor.set);
}

}  // namespace

bool Handles::open(const std::shared_ptr<Operation>& operation) {
  const SharedDescriptor& descriptor = operation->work.descriptor;
  const std::scoped_lock lock(mutex_);
  if (operations_.size() >= limits::kOpenHandles) {
    throw invalid_argument(limits::kOpenHandles,
                           " operations are open on this rank; wait for some before adding more");
  }
  if (holds_name(*descriptor) && !names_.insert(descriptor).second) {
    throw invalid_argument(
        "this name is already in flight; wait for that operation first, or "
        "give this one another name");
  }
  operation->id = next_id_;
  next_id_ = OperationId{static_cast<std::uint64_t>(next_id_) + 1};
  operations_.emplace(operation->id, operation);
  return operations_.size() > 1;
}

void Handles::discard(const Operation& operation) {
  const std::scoped_lock lock(mutex_);
  names_.erase(operation.work.descriptor);
  operations_.erase(operation.id);
}

std::shared_ptr<Operation> Handles::find(OperationId id) {
  const std::scoped_lock lock(mutex_);
  const auto found = operations_.find(id);
  if (found != operations_.end() && !found->second->released) return found->second;
  throw invalid_argument("handle ", static_cast<std::uint64_t>(id),
                         " is unknown: it was already waited for, or is from before a shutdown");
}

std::vector<Operation*> Handles::claim(std::span<const OperationId> ids) {
  std::vector<Operation*> claimed;
  claimed.reserve(ids.size());
  const std::scoped_lock lock(mutex_);
  for (const OperationId id : ids) claimed.push_back(operations_.at(id).get());
  return claimed;
}

void Handles::launch(std::span<Operation* const> operations) {
  const std::scoped_lock lock(mutex_);
  for (Operation* operation : operations) {
    if (operation->work.failure) continue;
    free_name_soon(*operation);
    operation->launched = true;
  }
}

void Handles::complete(std::span<Operation* const> operations) {
  for (Operation* operation : operations) {
    Work& work = operation->work;
    if (work.failure) work.failure = work.descriptor->with_label(*work.failure);
    if (!operation->on_done) continue;
    {
      // Free the name first, because the callback may submit it again.
      const std::scoped_lock lock(mutex_);
      names_.erase(work.descriptor);
    }
    operation->on_done(work.failure ? &*work.failure : nullptr);
  }

  const std::scoped_lock lock(mutex_);
  for (Operation* operation : operations) {
    if (!operation->launched) free_name_soon(*operation);
    // Set `done` first: a thread that sees `launched` without `done` relies on a GPU event.
    operation->done = true;
    operation->launched = true;
    if (operation->released) operations_.erase(OperationId(operation->id));
  }
}

void Handles::free_names() {
  const std::scoped_lock lock(mutex_);
  erase_freed_names();
}

void Handles::erase_freed_names() {
  // `clear` avoids hashing each name but visits every bucket, so use it only if the table is dense.
  if (names_to_free_.size() == names_.size() && names_.size() * 16 > names_.bucket_count()) {
    names_.clear();
  } else {
    for (const SharedDescriptor& descriptor : names_to_free_) names_.erase(descriptor);
  }
  names_to_free_.clear();
}

void Handles::release(Operation& operation) {
  const std::scoped_lock lock(mutex_);
  operation.released = true;
  if (operation.done) operations_.erase(operation.id);
}

bool Handles::release_if_succeeded(OperationId id) {
  const std::scoped_lock lock(mutex_);
  const auto found = operations_.find(id);
  if (found == operations_.end() || !found->second->done || found->second->work.failure) {
    return false;
  }
  found->second->released = true;
  operations_.erase(found);
  erase_freed_names();
  return true;
}

void Handles::free_name_soon(const Operation& operation) {
  const SharedDescriptor& descriptor = operation.work.descriptor;
  if (!operation.on_done && holds_name(*descriptor)) names_to_free_.push_back(descriptor);
}

bool Handles::is_empty() {
  const std::scoped_lock lock(mutex_);
  return operations_.empty() && names_.empty();
}

std::vector<SharedDescriptor> Handles::unfinished() {
  std::map<OperationId, SharedDescriptor> by_age;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, operation] : operations_) {
    if (!operation->done) by_age.emplace(id, operation->work.descriptor);
  }
  std::vector<SharedDescriptor> descriptors;
  descriptors.reserve(by_age.size());
  for (auto& [id, descriptor] : by_age) descriptors.push_back(std::move(descriptor));
  return descriptors;
}

OperationId Handles::next_id() {
  const std::scoped_lock lock(mutex_);
  return next_id_;
}

}  // namespace roundel
