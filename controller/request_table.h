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
    /// Whether this member has had its turn: it has asked, or been excused.
    bool taken = false;
    /// Whether a thread of this member is waiting for the operation.
    bool blocked = false;
    /// Whether the member has not asked, and need not, since it is waiting in a join.
    bool joined = false;
    /// Has no descriptor unless the member has asked.
    Request request;
    Duration requested_at{};
  };

  SharedSet set;
  /// By member index.
  std::vector<Slot> slots;
  std::size_t slots_taken = 0;
  std::size_t slots_joined = 0;
  /// The member that has asked last.
  Rank latest = 0;
  /// Entries are numbered in the order in which they were opened.
  std::uint64_t number = 0;
  Duration since{};
  bool warned = false;
  /// Once it has failed, an entry only stays to give the same error to members that call late.
  std::optional<Error> failure;
  /// If it failed in a deadlock, all operations that did. A late rank was going to call only one.
  std::shared_ptr<const std::vector<SharedDescriptor>> deadlock;

  /// The descriptor of the first member that has asked.
  [[nodiscard]] const SharedDescriptor& descriptor() const;
  [[nodiscard]] std::vector<Rank> missing() const;
  [[nodiscard]] std::vector<Rank> blocked() const;
  [[nodiscard]] std::vector<Rank> joined() const;

  /// Rejects the members that have asked, and later those that do.
  void fail(const Error& error, std::vector<Envelope>& out);
};

/// The operations for which some members have asked, but not all.
///
/// Entries with one `PairingKey` queue up, and a request takes the first free seat of its member.
/// That one rule pairs unnamed operations in order, and keeps the retry of a name that timed out
/// apart from its first attempt.
///
/// A rank that waits in a join is not waited for. That is worked out anew whenever an entry is
/// looked at, so a join that fails leaves no trace.
class RequestTable {
 public:
  /// Appends to `complete` the entries that now lack nobody and have not failed. Only a join can
  /// complete others than its own, and those come first.
  void add(const SharedSet& set, Rank from, Request request, Duration now,
           std::vector<Entry>& complete, std::vector<Envelope>& out);

  /// The entries that have not failed, oldest first. Valid until the ledger changes.
  [[nodiscard]] std::vector<Entry*> open_entries();
  /// Null if that request has been answered.
  [[nodiscard]] Entry* find(Rank rank, OperationId id);

  /// Fails and forgets the entries of the chosen sets.
  void close(const std::function<bool(const ProcessSet&)>& chosen, const Error& error,
             std::vector<Envelope>& out);
  /// Fails the entries under `keys` that lack one of the error's ranks, and stops expecting those
  /// ranks there, so that their next requests pair with each other.
  void break_deadlock(std::vector<SharedDescriptor> keys, const Error& error,
                      std::vector<Envelope>& out);
  /// Stops expecting late ranks to collect their errors.
  void forget_failures();
  void clear() { queues_.clear(); }

  [[nodiscard]] bool empty() const { return queues_.empty(); }

 private:
  /// A `std::deque` would allocate half a kilobyte for each name, which mostly has one entry.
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

  /// Null unless some members are waiting in one.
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
