// A program of its own, since it replaces operator new for the library too.

#include <algorithm>
#include <new>

#include "test/support/job.h"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

// NOLINTBEGIN(*-no-malloc, *-owning-memory)
[[gnu::visibility("default"), gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* const memory = std::malloc(std::max<std::size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}

[[gnu::visibility("default"), gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}

[[gnu::visibility("default"), gnu::noinline]] void operator delete(void* memory,
                                                                   std::size_t /*size*/) noexcept {
  std::free(memory);
}
// NOLINTEND(*-no-malloc, *-owning-memory)

namespace roundel {
namespace {

class Allocation : public JobTest {
 protected:
  /// Of many calls, since one for which a rank is late goes to the coordinator.
  static std::size_t fewest_for(const roundel_request& request) {
    std::size_t fewest = SIZE_MAX;
    for (int call = 0; call < 200; ++call) {
      const std::size_t before = allocations;
      const roundel_status status = run(request);
      fewest = std::min(fewest, allocations - before);
      EXPECT_EQ(status, ROUNDEL_OK);
    }
    return fewest;
  }
};

TEST_F(Allocation, IsNoneForARepeatedSmallCall) {
  auto input = Tensor<float>::of({2, 3}, [](int) { return 0; });
  auto output = input;
  const roundel_tensor from = input.view();
  const roundel_tensor to = output.view();
  for (const roundel_collective collective : {ROUNDEL_ALLREDUCE, ROUNDEL_BROADCAST}) {
    roundel_request request = request_for(collective, from, "a name too long to fit in a string");
    EXPECT_EQ(fewest_for(request), 0U);
    request.outputs = &to;
    EXPECT_EQ(fewest_for(request), 0U);
  }
}

TEST_F(Allocation, IsCountedInTheLibrary) {
  auto large = Tensor<float>::of({10'000}, [](int) { return 0; });
  EXPECT_GT(fewest_for(request_for(ROUNDEL_ALLREDUCE, large.view())), 0U);
}

}  // namespace
}  // namespace roundel
