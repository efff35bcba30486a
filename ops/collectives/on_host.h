#pragma once

#include <cstddef>
#include <span>

#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

// The steps through shared memory of the collectives that span hosts. All members of a host make
// the same calls, with the same owners and sizes.
namespace roundel {

/// Bytes for which one member of the host does the network's part of the work.
struct OwnedPart {
  /// An index in the local group.
  std::size_t owner;
  BufferList from;
  BufferList into;
};

/// Reduces each part's `from` over the members of this host, into its owner's `into`.
void reduce_on_host(const RankGroup& group, DType dtype, const Reduction& reduction,
                    std::span<const OwnedPart> parts);

/// Copies each part from its owner's `from` into the other members' `into`.
void share_on_host(const RankGroup& group, std::span<const OwnedPart> parts, Cache cache);

}  // namespace roundel
