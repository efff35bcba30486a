#include "runtime/descriptor_pool.h"

#include <algorithm>
#include <utility>

namespace roundel {

void DescriptorPool::clear_draft() {
  draft_.name.clear();
  draft_ = {.name = std::move(draft_.name), .tensors = std::move(draft_.tensors)};
}

SharedDescriptor DescriptorPool::share_draft() {
  if (draft_.tensors.size() > 1) {
    return std::make_shared<const Descriptor>(std::exchange(draft_, {}));
  }
  const std::size_t hash = draft_.hash();
  auto& [hashes, descriptors] = rows_.at(hash % kRows);
  for (std::size_t way = 0; way < kWays; ++way) {
    const SharedDescriptor& known = descriptors.at(way);
    if (hashes.at(way) == hash && known && *known == draft_) return known;
  }
  auto made = std::make_shared<const Descriptor>(draft_);
  std::ranges::rotate(hashes, hashes.end() - 1);
  std::ranges::rotate(descriptors, descriptors.end() - 1);
  hashes.front() = hash;
  return descriptors.front() = std::move(made);
}

}  // namespace roundel
