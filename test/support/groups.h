#pragma once

#include <numeric>
#include <vector>

#include "test/support/job.h"

namespace roundel {

/// Creates a group of the ranks from `first` up, or returns -1.
inline std::int32_t make_group(int first = 0, const char* name = nullptr) {
  std::vector<std::int32_t> ranks(static_cast<std::size_t>(roundel_size() - first));
  std::iota(ranks.begin(), ranks.end(), first);
  std::int32_t id = -1;
  roundel_group_create({ranks.data(), ranks.size()}, name, ROUNDEL_NO_TIMEOUT, &id);
  return id;
}

inline roundel_request group_request(std::int32_t group, roundel_collective collective,
                                     const roundel_tensor& input, int root = 0) {
  roundel_request request = request_for(collective, input);
  request.process_set = group;
  request.root = root;
  return request;
}

inline roundel_handle submit(const roundel_request& request) {
  roundel_handle handle = 0;
  EXPECT_EQ(roundel_submit(&request, &handle), ROUNDEL_OK) << last_message();
  return handle;
}

}  // namespace roundel
