#include <gtest/gtest.h>

#ifdef NCCL_LIBRARY
#include "test/ops/cuda/gpu.h"
#endif

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // Stop at the first failure, after which this rank's collectives would not match the others'.
  GTEST_FLAG_SET(fail_fast, true);
#ifdef NCCL_LIBRARY
  const char* const device = std::getenv("TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  if (device != nullptr && device == std::string("cuda")) roundel::TestGpu::install();
#endif
  return RUN_ALL_TESTS();
}
