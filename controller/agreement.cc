#include "controller/agreement.h"

#include <algorithm>
#include <span>
#include <utility>

namespace roundel {
namespace {

/// The dimensions on which members must agree.
std::span<const std::int64_t> common_shape(bool rows_may_differ, const Shape& shape) {
  return std::span(shape).subspan(rows_may_differ ? 1 : 0);
}

/// Compares the requests one property at a time, and keeps the error for the first that differs.
class Comparison {
 public:
  Comparison(const Entry& entry, const Topology& topology) : entry_(entry), topology_(topology) {}

  /// `get` extracts the property from a descriptor.
  template <typename Get>
  void compare(std::string_view aspects, Get get) {
    compare(
        aspects, [&](const Descriptor& a, const Descriptor& b) { return get(a) == get(b); },
        [&](const Descriptor& descriptor) { return to_text(get(descriptor)); });
  }

  template <typename Same, typename Show>
  void compare(std::string_view aspects, Same same, Show show, std::string_view note = "") {
    const auto agrees = [&](const Entry::Slot& slot) {
      return slot.joined || same(*entry_.descriptor(), *slot.request.descriptor);
    };
    if (mismatch || std::ranges::all_of(entry_.slots, agrees)) return;
    std::vector<std::string> values;
    std::vector<Rank> present;
    for (std::size_t member = 0; member < entry_.slots.size(); ++member) {
      if (entry_.slots[member].joined) continue;
      present.push_back(entry_.set->ranks[member]);
      values.push_back(show(*entry_.slots[member].request.descriptor));
    }
    auto [account, ranks] = topology_.describe_mismatch(present, values);
    mismatch.emplace(ErrorCode::mismatch, concat(subject, aspects, " differ: ", account, note),
                     std::move(ranks));
  }

  /// A prefix for the error message.
  std::string subject;
  std::optional<Error> mismatch;

 private:
  const Entry& entry_;
  const Topology& topology_;
};

void compare_tensor(Comparison& comparison, bool rows_may_differ, std::size_t index) {
  comparison.compare("dtypes", [=](const Descriptor& d) { return d.tensors[index].dtype; });
  comparison.compare(
      "shapes",
      [=](const Descriptor& a, const Descriptor& b) {
        return std::ranges::equal(common_shape(rows_may_differ, a.tensors[index].shape),
                                  common_shape(rows_may_differ, b.tensors[index].shape));
      },
      [=](const Descriptor& d) { return bracketed(d.tensors[index].shape); },
      rows_may_differ ? "; only the first dimension may differ" : "");
}

}  // namespace

std::optional<Error> find_mismatch(const Entry& entry, const Topology& topology) {
  const Descriptor& first = *entry.descriptor();
  if (has_root(first.kind) && std::ranges::count(entry.joined(), first.root) != 0) {
    return Error(ErrorCode::mismatch,
                 concat("its root, ", topology.name(first.root), ", has joined and ",
                        first.kind == Kind::broadcast ? "has nothing to send" : "takes no part"),
                 {first.root});
  }
  if ((first.is_plan || first.kind == Kind::gather) && entry.slots_joined != 0) {
    return Error(ErrorCode::mismatch,
                 concat(first.is_plan ? "a plan" : "it", " needs every member, but ",
                        topology.name(entry.joined()), " called join"),
                 entry.joined());
  }

  // Fast path: ranks behind a relay share one descriptor object, so compare each object only once.
  const Descriptor* checked = &first;
  const auto identical = [&](const Entry::Slot& slot) {
    const Descriptor* const own = slot.request.descriptor.get();
    return slot.joined || own == std::exchange(checked, own) || *own == first;
  };
  if (std::ranges::all_of(entry.slots, identical)) return std::nullopt;

  Comparison comparison(entry, topology);
  comparison.compare(
      "collectives", [](const Descriptor& a, const Descriptor& b) { return a.kind == b.kind; },
      [](const Descriptor& d) { return to_text(d.kind); },
      concat("; ", is_group(first.set) ? "a group's" : "unnamed",
             " operations pair in the order of their calls"));
  comparison.compare("names", [](const Descriptor& d) { return escape_controls(d.name); });
  comparison.compare("uses", [](const Descriptor& d) {
    return std::string_view(d.is_plan ? "a plan or a CUDA graph" : "a single call");
  });
  comparison.compare("group sizes", [](const Descriptor& d) { return d.tensors.size(); });
  comparison.compare("devices", [](const Descriptor& d) { return d.device; });
  comparison.compare("ops", [](const Descriptor& d) { return d.reduction.op; });
  comparison.compare("prescale factors", [](const Descriptor& d) { return d.reduction.prescale; });
  comparison.compare("postscale factors",
                     [](const Descriptor& d) { return d.reduction.postscale; });
  comparison.compare("roots", [](const Descriptor& d) { return d.root; });
  comparison.compare("process sets", [](const Descriptor& d) { return bracketed(d.members); });
  if (first.kind == Kind::reducescatter) {
    comparison.compare("sizes of the parts", [](const Descriptor& d) {
      return d.splits.empty() ? "equal ones" : bracketed(d.splits);
    });
  }
  const std::size_t count = first.tensors.size();
  for (std::size_t index = 0; index < count && !comparison.mismatch; ++index) {
    if (count > 1) comparison.subject = concat("tensor ", index + 1, " of ", count, ": ");
    compare_tensor(comparison, has_uneven_rows(first.kind) && !first.is_plan, index);
  }
  return comparison.mismatch;
}

}  // namespace roundel
