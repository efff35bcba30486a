#include "controller/request_table.h"

#include <algorithm>
#include <array>
#include <utility>

namespace roundel {
namespace {

template <typename Predicate>
std::vector<Rank> ranks_where(const Entry& entry, Predicate chosen) {
  std::vector<Rank> ranks;
  for (std::size_t member = 0; member < entry.slots.size(); ++member) {
    if (chosen(entry.slots[member])) ranks.push_back(entry.set->ranks[member]);
  }
  return ranks;
}

void take_slot(Entry& entry, std::size_t member) {
  entry.slots[member].taken = true;
  ++entry.slots_taken;
}

bool is_full(const Entry& entry) {
  return entry.slots_taken == entry.slots.size();
}

/// Makes a receive from any rank one from the sender of `send`.
Request from_sender_of(const Descriptor& send, Request receive) {
  Descriptor narrowed = *receive.descriptor;
  narrowed.root = send.root;
  narrowed.members = send.members;
  receive.descriptor = std::make_shared<const Descriptor>(std::move(narrowed));
  return receive;
}

}  // namespace

const SharedDescriptor& Entry::descriptor() const {
  const auto has_requested = [](const Slot& slot) { return slot.request.descriptor != nullptr; };
  return std::ranges::find_if(slots, has_requested)->request.descriptor;
}

std::vector<Rank> Entry::missing() const {
  return ranks_where(*this, [](const Slot& slot) { return !slot.taken && !slot.joined; });
}

std::vector<Rank> Entry::blocked() const {
  return ranks_where(*this, [](const Slot& slot) { return slot.blocked; });
}

std::vector<Rank> Entry::joined() const {
  if (slots_joined == 0) return {};
  return ranks_where(*this, [](const Slot& slot) { return slot.joined; });
}

void Entry::fail(const Error& error, std::vector<Envelope>& out) {
  if (failure) return;
  failure = error;
  for (std::size_t member = 0; member < slots.size(); ++member) {
    const Request& request = slots[member].request;
    if (request.descriptor) out.push_back({set->ranks[member], Rejection{request.id, error}});
  }
}

Entry RequestTable::Queue::pop() {
  Entry front = std::move(entries_[first_++]);
  if (2 * first_ >= entries_.size()) {
    entries_.erase(entries_.begin(), entries_.begin() + static_cast<std::ptrdiff_t>(first_));
    first_ = 0;
  }
  return front;
}

void RequestTable::Queue::drop_failed() {
  entries_.erase(entries_.begin(), entries_.begin() + static_cast<std::ptrdiff_t>(first_));
  first_ = 0;
  std::erase_if(entries_, [](const Entry& entry) { return entry.failure.has_value(); });
}

void RequestTable::add(const SharedSet& set, Rank from, Request request, Duration now,
                       std::vector<Entry>& complete, std::vector<Envelope>& out) {
  const Descriptor& asked = *request.descriptor;
  if (asked.is_from_any_rank()) {
    if (const Entry* send = find_send_for(asked)) {
      const SharedSet pair = send->set;
      return insert(pair, from, from_sender_of(*send->descriptor(), std::move(request)), now,
                    complete, out);
    }
  } else if (asked.kind == Kind::send_recv && asked.root == from) {
    if (std::optional<Request> receive = take_receive_for(request.descriptor)) {
      insert(set, asked.receiver(), from_sender_of(asked, std::move(*receive)), now, complete, out);
    }
  }
  insert(set, from, std::move(request), now, complete, out);
}

const Entry* RequestTable::find_send_for(const Descriptor& receive) {
  const Entry* oldest = nullptr;
  for (auto& [key, queue] : queues_) {
    if (key->kind != Kind::send_recv || key->set != receive.set || key->name != receive.name ||
        key->receiver() != receive.receiver()) {
      continue;
    }
    // Complete entries leave the queue, so all that are left lack the same end.
    const Entry& front = queue.entries().front();
    if (front.slots[front.set->index_of(receive.receiver())].taken) continue;
    if (oldest == nullptr || front.number < oldest->number) oldest = &front;
  }
  return oldest;
}

std::optional<Request> RequestTable::take_receive_for(const SharedDescriptor& send) {
  // A receive that names this sender goes first.
  if (queues_.contains(send)) return std::nullopt;
  const Rank receiver = send->receiver();
  const auto place =
      queues_.find(std::make_shared<const Descriptor>(Descriptor{.kind = Kind::send_recv,
                                                                 .set = send->set,
                                                                 .name = send->name,
                                                                 .root = receiver,
                                                                 .members = {receiver}}));
  if (place == queues_.end()) return std::nullopt;
  std::optional<Request> receive;
  while (!receive && !place->second.empty()) {
    Entry entry = place->second.pop();
    if (!entry.failure) receive = std::move(entry.slots[entry.set->index_of(receiver)].request);
  }
  if (place->second.empty()) queues_.erase(place);
  return receive;
}

void RequestTable::insert(const SharedSet& set, Rank from, Request request, Duration now,
                          std::vector<Entry>& complete, std::vector<Envelope>& out) {
  const std::size_t member = set->index_of(from);
  const SharedDescriptor key = request.descriptor;
  Queue& queue = queues_[key];
  const std::span<Entry> waiting = queue.entries();
  const auto first_free = std::ranges::partition_point(
      waiting, [member](const Entry& earlier) { return earlier.slots[member].taken; });
  Entry& entry = first_free != waiting.end()
                     ? *first_free
                     : queue.push({.set = set,
                                   .slots = std::vector<Entry::Slot>(set->size()),
                                   .number = opened_++,
                                   .since = now});
  if (entry.failure) out.push_back({from, Rejection{request.id, *entry.failure}});
  entry.slots[member].requested_at = now - request.age;
  entry.slots[member].request = std::move(request);
  take_slot(entry, member);
  entry.latest = from;
  if (entry.deadlock) skip_rest_of_deadlock(entry, from);

  if (key->kind == Kind::join) {
    joins_.try_emplace(set->id, key);
    std::multimap<std::uint64_t, SharedDescriptor> others;
    for (auto& [other, its_queue] : queues_) {
      // Complete other joins last, because the remaining entries may depend on their being open.
      const bool is_join = other->kind == Kind::join;
      if (!PairingKey()(other, key))
        others.emplace(is_join ? opened_ : its_queue.entries().front().number, other);
    }
    for (const auto& [number, other] : others) take_complete(other, now, complete);
  } else if (joins_.empty() && !is_full(entry)) {
    return;
  }
  take_complete(key, now, complete);
}

Entry* RequestTable::find_join(SetId set) {
  const auto key = joins_.find(set);
  if (key == joins_.end()) return nullptr;
  const auto place = queues_.find(key->second);
  if (place == queues_.end()) {
    joins_.erase(key);
    return nullptr;
  }
  const std::span<Entry> entries = place->second.entries();
  const auto open = std::ranges::find_if(entries, [](const Entry& each) { return !each.failure; });
  return open != entries.end() ? &*open : nullptr;
}

void RequestTable::mark_joined(Entry& entry) {
  if (joins_.empty() && entry.slots_joined == 0) return;
  // A send, a reset and a change of sets need a request from every rank, even a joined one.
  const Kind kind = entry.descriptor()->kind;
  const bool may_skip =
      is_collective(kind) || (kind == Kind::join && entry.set->id != SetId::world);
  const std::array joins{may_skip ? find_join(SetId::world) : nullptr,
                         is_collective(kind) ? find_join(entry.set->id) : nullptr};
  entry.slots_joined = 0;
  for (std::size_t member = 0; member < entry.slots.size(); ++member) {
    const auto waits_in = [rank = entry.set->ranks[member]](const Entry* join) {
      return join != nullptr && join->slots[join->set->index_of(rank)].taken;
    };
    Entry::Slot& slot = entry.slots[member];
    slot.joined = !slot.taken && std::ranges::any_of(joins, waits_in);
    entry.slots_joined += slot.joined ? 1 : 0;
  }
}

/// Each member fills its slots from the front of the queue, so entries complete in order.
void RequestTable::take_complete(const SharedDescriptor& key, Duration now,
                                 std::vector<Entry>& complete) {
  const auto place = queues_.find(key);
  Queue& queue = place->second;
  while (!queue.empty()) {
    Entry& front = queue.entries().front();
    mark_joined(front);
    if (front.slots_taken + front.slots_joined < front.slots.size()) return;
    // A join does not count as stalled while the other ranks make progress.
    for (const SetId set : {SetId::world, front.set->id}) {
      if (Entry* join = find_join(set)) join->since = now;
    }
    Entry entry = queue.pop();
    if (!entry.failure) complete.push_back(std::move(entry));
  }
  queues_.erase(place);
}

std::vector<Entry*> RequestTable::open_entries() {
  // No sender is owed the error of a receive from any rank.
  for (auto& [key, queue] : queues_) {
    if (key->is_from_any_rank()) queue.drop_failed();
  }
  std::erase_if(queues_, [](const auto& keyed) { return keyed.second.empty(); });

  std::vector<Entry*> entries;
  for (auto& [key, queue] : queues_) {
    for (Entry& entry : queue.entries()) {
      mark_joined(entry);
      if (!entry.failure) entries.push_back(&entry);
    }
  }
  std::ranges::sort(entries, {}, &Entry::number);
  return entries;
}

Entry* RequestTable::find(Rank rank, OperationId id) {
  for (auto& [key, queue] : queues_) {
    const ProcessSet& set = *queue.entries().front().set;
    if (!set.contains(rank)) continue;
    const std::size_t member = set.index_of(rank);
    for (Entry& entry : queue.entries()) {
      const Request& request = entry.slots[member].request;
      if (!request.descriptor || request.id != id || entry.failure) continue;
      mark_joined(entry);
      return &entry;
    }
  }
  return nullptr;
}

void RequestTable::close(const std::function<std::optional<Error>(const Entry&)>& reason,
                         std::vector<Envelope>& out) {
  for (auto place = queues_.begin(); place != queues_.end();) {
    const std::optional<Error> error = reason(place->second.entries().front());
    if (!error) {
      ++place;
      continue;
    }
    for (Entry& entry : place->second.entries()) entry.fail(*error, out);
    place = queues_.erase(place);
  }
}

void RequestTable::break_deadlock(std::vector<SharedDescriptor> keys, const Error& error,
                                  std::vector<Envelope>& out) {
  const auto deadlock = std::make_shared<const std::vector<SharedDescriptor>>(std::move(keys));
  for (const SharedDescriptor& key : *deadlock) {
    for (Entry& entry : queues_.at(key).entries()) {
      for (const Rank rank : entry.missing()) {
        if (!std::ranges::binary_search(error.ranks(), rank)) continue;
        if (!entry.failure) entry.deadlock = deadlock;
        entry.fail(error, out);
        take_slot(entry, entry.set->index_of(rank));
      }
    }
  }
  for (const SharedDescriptor& key : *deadlock) drop_full(key);
}

void RequestTable::forget_failures() {
  for (auto& [key, queue] : queues_) queue.drop_failed();
  std::erase_if(queues_, [](const auto& keyed) { return keyed.second.empty(); });
}

/// Once a late rank has received a deadlock's error, the other entries of that deadlock stop
/// expecting it. Otherwise they would reject its next, valid calls.
void RequestTable::skip_rest_of_deadlock(const Entry& collected, Rank rank) {
  for (const SharedDescriptor& key : *collected.deadlock) {
    const auto place = queues_.find(key);
    if (place == queues_.end() || PairingKey()(key, collected.descriptor())) continue;
    for (Entry& entry : place->second.entries()) {
      if (!entry.set->contains(rank)) break;
      const std::size_t member = entry.set->index_of(rank);
      if (entry.slots[member].taken) continue;
      if (entry.deadlock != collected.deadlock) break;
      take_slot(entry, member);
    }
    drop_full(key);
  }
}

void RequestTable::drop_full(const SharedDescriptor& key) {
  const auto place = queues_.find(key);
  if (place == queues_.end()) return;
  Queue& queue = place->second;
  while (!queue.empty() && is_full(queue.entries().front())) queue.pop();
  if (queue.empty()) queues_.erase(place);
}

}  // namespace roundel
