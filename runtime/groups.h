#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/access_tracker.h"
#include "runtime/plan.h"

namespace roundel {

/// What this rank remembers of the calls on its groups: to keep them in order, and to launch
/// repeated CUDA calls as plans. Thread-safe.
///
/// All members make the same calls on a group, and each call succeeds on all or fails on all. So
/// they agree on which call repeats an earlier one, without telling each other.
class Groups : NonMovable {
 public:
  /// The history of one CUDA call.
  struct Repeat {
    std::optional<Plan> plan;
    /// Until there is a plan: the latest such call, or null.
    std::shared_ptr<Operation> previous;
  };

  /// Records a call that is about to be negotiated or launched. See `AccessTracker`.
  AccessTracker::Conflicts track(const std::shared_ptr<Operation>& operation);

  Repeat find_repeat(const SharedDescriptor& call, Epoch epoch);
  /// Does nothing if the group has too many different calls already.
  void set_repeat(const SharedDescriptor& call, Repeat repeat);

  /// Records a CUDA collective that has been submitted for negotiation.
  void add_negotiated(const std::shared_ptr<Operation>& operation);
  /// Returns and forgets the latest of those in each group.
  std::vector<std::shared_ptr<Operation>> take_negotiated();

  void remove(SetId group);

 private:
  struct ByValue {
    std::size_t operator()(const SharedDescriptor& each) const { return each->hash(); }
    bool operator()(const SharedDescriptor& left, const SharedDescriptor& right) const {
      return *left == *right;
    }
  };

  struct Group {
    AccessTracker accesses;
    /// The epoch of `repeats`.
    Epoch epoch;
    std::unordered_map<SharedDescriptor, Repeat, ByValue, ByValue> repeats;
    std::shared_ptr<Operation> negotiated;
  };

  std::mutex mutex_;
  std::map<SetId, Group> groups_;
};

}  // namespace roundel
