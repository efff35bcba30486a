#include "runtime/negotiation/burst.h"

#include <gtest/gtest.h>

namespace roundel {
namespace {

Burst burst_of(int tensors, std::size_t bytes) {
  Burst burst;
  for (int i = 0; i < tensors; ++i) burst.add(bytes);
  return burst;
}

TEST(Burst, GetsAWholePeriodThoughTheTimerOfAnEarlierOneFires) {
  const Clock::time_point before = Clock::now();
  EXPECT_GE(burst_of(1, 4).time_left(before), Burst::kPeriod);
}

TEST(Burst, GoesOnOnlyWhileSmallTensorsPourIn) {
  const Clock::time_point later = Clock::now() + std::chrono::hours(1);
  EXPECT_EQ(burst_of(3, 4).time_left(later), Duration());
  EXPECT_EQ(burst_of(100, 1 << 20).time_left(later), Duration());
  EXPECT_EQ(burst_of(10'000, 4).time_left(later), Duration());

  Burst pouring = burst_of(100, 4);
  EXPECT_EQ(pouring.time_left(later), Burst::kPeriod);
  EXPECT_EQ(pouring.time_left(later + Burst::kPeriod), Duration());
}

}  // namespace
}  // namespace roundel
