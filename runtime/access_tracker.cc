#include "runtime/access_tracker.h"

#include <algorithm>
#include <utility>

namespace roundel {
namespace {

std::shared_ptr<Operation> if_unfinished(const std::weak_ptr<Operation>& operation) {
  std::shared_ptr<Operation> alive = operation.lock();
  return alive && !alive->done ? alive : nullptr;
}

}  // namespace

AccessTracker::Conflicts AccessTracker::add(const std::shared_ptr<Operation>& operation) {
  const Work& work = operation->work;
  const bool is_transfer = work.descriptor->kind == Kind::send_recv;
  accesses_.clear();
  const auto note = [&](const auto& views, bool is_write) {
    for (const TensorView& view : views) {
      const std::span extent = view.extent();
      if (extent.empty()) continue;
      accesses_.push_back(
          {extent.data(), extent.data() + extent.size(), is_write, view.dense(), operation});
    }
  };
  note(work.outputs, !operation->only_reads);
  note(work.output_parts, true);
  if (work.inputs != work.outputs) note(work.inputs, false);
  note(work.input_parts, false);

  if (!if_unfinished(last_collective_)) {
    collective_reads_.clear();
    collective_writes_.clear();
  }
  std::erase_if(transfers_, [](const Access& each) { return each.operation.expired(); });
  Conflicts conflicts;
  for (const Access& access : accesses_) find_conflicts(access, is_transfer, conflicts);
  for (Access& access : accesses_) {
    Ranges& ranges = access.is_write ? collective_writes_ : collective_reads_;
    is_transfer ? transfers_.push_back(std::move(access)) : insert(ranges, std::move(access));
  }
  if (!is_transfer) last_collective_ = operation;
  return conflicts;
}

void AccessTracker::find_conflicts(const Access& access, bool is_transfer,
                                   Conflicts& conflicts) const {
  const auto search = [&](const Ranges& ranges) {
    for (auto next = ranges.upper_bound(access.begin);
         next != ranges.end() && next->second.begin < access.end; ++next) {
      std::shared_ptr<Operation> earlier = if_unfinished(next->second.operation);
      if (!earlier) continue;
      if (is_transfer) {
        conflicts.to_finish.push_back(std::move(earlier));
      } else {
        conflicts.starts_batch = true;
      }
    }
  };
  search(collective_writes_);
  if (access.is_write) search(collective_reads_);

  for (const Access& transfer : transfers_) {
    if (transfer.end <= access.begin || access.end <= transfer.begin) continue;
    // A needless wait between two transfers could deadlock, as in an exchange of a matrix's
    // columns, or with receives into a buffer that nobody reads.
    const bool conflicts_with_it =
        is_transfer ? transfer.is_write != access.is_write && transfer.is_dense && access.is_dense
                    : transfer.is_write || access.is_write;
    if (!conflicts_with_it) continue;
    if (auto earlier = if_unfinished(transfer.operation))
      conflicts.to_finish.push_back(std::move(earlier));
  }
}

void AccessTracker::insert(Ranges& ranges, Access access) {
  auto next = ranges.upper_bound(access.begin);
  for (const std::byte* const end = access.end; next != ranges.end() && next->second.begin < end;
       next = ranges.erase(next)) {
    if (!if_unfinished(next->second.operation)) continue;
    access.begin = std::min(access.begin, next->second.begin);
    access.end = std::max(access.end, next->second.end);
  }
  ranges.emplace_hint(next, access.end, access);
}

}  // namespace roundel
