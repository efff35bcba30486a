#pragma once

#include <algorithm>
#include <array>

#include "bindings/common/request.h"

namespace roundel::tf {

/// The rank, local rank, local size, process set size, and whether this rank is a member.
inline std::array<std::int32_t, 5> rank_info(std::int32_t process_set) {
  roundel_info info = ROUNDEL_INFO_INIT;
  throw_if_failed(roundel_get_info(&info));
  const std::vector<std::int32_t> ranks = process_set_ranks(process_set);
  return {info.rank, info.local_rank, info.local_size, static_cast<std::int32_t>(ranks.size()),
          std::ranges::binary_search(ranks, info.rank) ? 1 : 0};
}

}  // namespace roundel::tf
