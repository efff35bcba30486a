#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/time.h"
#include "controller/messages.h"
#include "process_sets/process_set.h"

namespace roundel {

/// One operation, while the coordinator collects its members' requests.
struct Entry {
  struct Slot {
    /// Whether the member has sent its request, or is no longer expected to after a deadlock.
    bool taken = false;
    /// Whether a thread of this member is waiting for the operation.
    bool blocked = false;
    /// Whether the member is waiting in a join, so that the operation goes ahead without it.
    bool joined = false;
    /// Has a null descriptor until the member has sent its request.
    Request request;
    Duration requested_at{};
  };

  SharedSet set;
  /// One for each member, by its index in the set.
  std::vector<Slot> slots;
  std::size_t slots_taken = 0;
  std::size_t slots_joined = 0;
  /// The rank whose request came last.
  Rank latest = 0;
  /// Entries are numbered in the order in which they were opened.
  std::uint64_t number = 0;
  Duration since{};
  bool warned = false;
  /// A failed entry stays in the table only to give the same error to members that call late.
  std::optional<Error> failure;
  /// If the entry failed in a deadlock: all operations of that deadlock. A late rank will call only
  /// one of them.
  std::shared_ptr<const std::vector<SharedDescriptor>> deadlock;

  /// The descriptor of the lowest member that has sent its request.
  [[nodiscard]] const SharedDescriptor& descriptor() const;
  [[nodiscard]] std::vector<Rank> missing() const;
  [[nodiscard]] std::vector<Rank> blocked() const;
  [[nodiscard]] std::vector<Rank> joined() const;

  /// Rejects the requests received so far. Requests that arrive later get the same error.
  void fail(const Error& error, std::vector<Envelope>& out);
};

/// The operations that some members have requested, but not yet all.
///
/// For each `PairingKey`, every rank's n-th request matches the other ranks' n-th. That one rule
/// matches unnamed operations in order, and keeps the retry of a name that timed out apart from its
/// first attempt.
///
/// A receive from any rank takes the oldest send that has no receive. Until there is one, it is an
/// entry of the whole set, which never completes.
///
/// An operation does not wait for a rank that is waiting in a join. This is recomputed each time an
/// entry is examined, so a join that fails leaves no state behind.
class RequestTable {
 public:
  /// Adds a request, and appends to `complete` the entries that have not failed and now miss no
  /// member. A join can complete other entries too, and those come before its own.
  void add(const SharedSet& set, Rank from, Request request, Duration now,
           std::vector<Entry>& complete, std::vector<Envelope>& out);

  /// Returns the entries that have not failed, oldest first. Valid until the table changes.
  [[nodiscard]] std::vector<Entry*> open_entries();
  /// Returns null if that request has been committed or rejected.
  [[nodiscard]] Entry* find(Rank rank, OperationId id);

  /// Fails and forgets the entries for which `reason` returns an error. It sees one for each key.
  void close(const std::function<std::optional<Error>(const Entry&)>& reason,
             std::vector<Envelope>& out);
  /// Fails the entries under `keys` that miss one of the error's ranks. Those ranks are no longer
  /// expected there, so their next requests match each other.
  void break_deadlock(std::vector<SharedDescriptor> keys, const Error& error,
                      std::vector<Envelope>& out);
  /// Drops the failed entries, without waiting for late ranks to receive their errors.
  void forget_failures();
  void clear() { queues_.clear(); }

  [[nodiscard]] bool empty() const { return queues_.empty(); }

 private:
  /// A FIFO queue. `std::deque` would allocate half a kilobyte for each name, most with one entry.
  class Queue {
   public:
    [[nodiscard]] std::span<Entry> entries() { return std::span(entries_).subspan(first_); }
    [[nodiscard]] bool empty() const { return first_ == entries_.size(); }
    Entry& push(Entry entry) { return entries_.emplace_back(std::move(entry)); }
    Entry pop();
    void drop_failed();

   private:
    std::vector<Entry> entries_;
    std::size_t first_ = 0;
  };

  void insert(const SharedSet& set, Rank from, Request request, Duration now,
              std::vector<Entry>& complete, std::vector<Envelope>& out);
  /// Returns the oldest entry that `receive`, which is from any rank, could complete, or null.
  const Entry* find_send_for(const Descriptor& receive);
  /// Removes and returns the oldest receive from any rank that `send` should go to, if there is
  /// one.
  std::optional<Request> take_receive_for(const SharedDescriptor& send);
  /// Returns the set's join if some members are waiting in one, or else null.
  Entry* find_join(SetId set);
  void mark_joined(Entry& entry);
  void take_complete(const SharedDescriptor& key, Duration now, std::vector<Entry>& complete);
  void skip_rest_of_deadlock(const Entry& collected, Rank rank);
  void drop_full(const SharedDescriptor& key);

  std::unordered_map<SharedDescriptor, Queue, PairingKey, PairingKey> queues_;
  /// The keys of the sets that may have a join under way.
  std::map<SetId, SharedDescriptor> joins_;
  std::uint64_t opened_ = 0;
};

}  // namespace roundel
