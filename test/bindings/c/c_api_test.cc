// The C API's contract, apart from moving data. The sanitizers watch these on several ranks.

#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "test/support/job.h"

namespace roundel {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Integers = Tensor<std::int64_t>;

class CApi : public JobTest {
 protected:
  void expect_working() {
    std::int64_t value = rank;
    ASSERT_OK(sum(value));
    EXPECT_EQ(value, rank_sum());
  }

  static std::vector<std::int32_t> blamed() {
    const roundel_error& error = *roundel_last_error();
    return {error.ranks, error.ranks + error.rank_count};
  }

  Integers scalar{{}, {1}};
  roundel_tensor view = scalar.view();
};

roundel_value integer(std::int64_t& value) {
  roundel_value result{ROUNDEL_VALUE_INTEGER, ROUNDEL_TENSOR_INIT};
  result.tensor.dtype = ROUNDEL_INT64;
  result.tensor.data = &value;
  return result;
}

/// Blocks until some rank has set the key.
void await_key(const char* key) {
  roundel_value* value = nullptr;
  ASSERT_OK(roundel_store_get(key, ROUNDEL_NO_TIMEOUT, &value));
  roundel_value_free(value);
}

void set_key(const char* key) {
  std::int64_t one = 1;
  const roundel_value value = integer(one);
  ASSERT_OK(roundel_store_set(key, &value));
}

TEST_F(CApi, RefusesBadRequestsByName) {
  const auto refusal = [&](auto spoil) {
    roundel_tensor tensor = view;
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, tensor, "x");
    spoil(request, tensor);
    return run(request) == ROUNDEL_INVALID_ARGUMENT ? last_message() : "accepted";
  };
  const std::array<std::int64_t, 2> huge{1LL << 40, 1LL << 40};
  EXPECT_THAT(refusal([](auto& r, auto&) { r.struct_size = 8; }), HasSubstr("struct_size"));
  EXPECT_THAT(refusal([](auto& r, auto&) { r.collective = 11; }), HasSubstr("collective 11"));
  EXPECT_THAT(refusal([](auto& r, auto&) { r.op = 9; }), HasSubstr("allreduce \"x\": op 9"));
  EXPECT_THAT(refusal([](auto& r, auto&) { r.device = 2; }), HasSubstr("device 2"));
  EXPECT_THAT(refusal([](auto& r, auto&) { r.process_set = -1; }), HasSubstr("has id -1"));
  EXPECT_THAT(refusal([](auto& r, auto&) { r.inputs = nullptr; }), HasSubstr("inputs is null"));
  EXPECT_THAT(refusal([](auto& r, auto&) { r.count = 1U << 20U; }), HasSubstr("at most 65536"));
  EXPECT_THAT(refusal([](auto&, auto& t) { t.dtype = 20; }), HasSubstr("dtype 20"));
  EXPECT_THAT(refusal([](auto&, auto& t) { t.ndim = -1; }), HasSubstr("-1 dimensions"));
  EXPECT_THAT(refusal([](auto&, auto& t) { t.data = nullptr; }), HasSubstr("no data"));
  EXPECT_THAT(refusal([&](auto&, auto& t) { t.ndim = 2, t.shape = huge.data(); }),
              HasSubstr("too large"));
  EXPECT_EQ(roundel_run(nullptr, 1), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_EQ(roundel_wait(0, 1), ROUNDEL_INVALID_ARGUMENT);
  expect_working();
}

TEST_F(CApi, TakesARequestFromBeforeThereWereDevices) {
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, view);
  request.struct_size = offsetof(roundel_request, device);
  request.device = -1;
  roundel_handle handle = 0;
  ASSERT_OK(roundel_submit(&request, &handle));
  // With no GPU to wait for it, the caller does.
  ASSERT_OK(roundel_wait_on_stream(handle, nullptr, ROUNDEL_NO_TIMEOUT));
  EXPECT_THAT(scalar.values, ElementsAre(size));
}

TEST_F(CApi, ReportsAMismatchOnEveryRank) {
  if (size == 1) return expect_working();
  auto tensor = Integers::of({rank == size - 1 ? 3 : 2}, [](int) { return 0; });
  ASSERT_EQ(run(request_for(ROUNDEL_ALLREDUCE, tensor.view(), "w")), ROUNDEL_MISMATCH);
  EXPECT_STREQ(roundel_last_error()->name, "w");
  EXPECT_EQ(blamed(), size == 2 ? (std::vector{0, 1}) : std::vector{size - 1});
  expect_working();
}

TEST_F(CApi, RefusesANameUntilTheRankHasWaitedOrPolled) {
  std::promise<void> later_done;
  Integers later = scalar;
  const roundel_tensor later_view = later.view();
  roundel_request witness = request_for(ROUNDEL_ALLREDUCE, later_view, "later");
  witness.context = &later_done;
  witness.on_done = [](void* done, const roundel_error*) {
    static_cast<std::promise<void>*>(done)->set_value();
  };

  const roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, "x");
  roundel_handle handle = 0;
  roundel_handle witness_handle = 0;
  ASSERT_OK(roundel_submit(&request, &handle));
  ASSERT_OK(roundel_submit(&witness, &witness_handle));
  later_done.get_future().wait();
  EXPECT_EQ(run(request), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(last_message(), HasSubstr("already in flight"));

  ASSERT_OK(roundel_wait(witness_handle, ROUNDEL_NO_TIMEOUT));
  ASSERT_OK(run(request));
  ASSERT_OK(roundel_wait(handle, ROUNDEL_NO_TIMEOUT));
  EXPECT_THAT(scalar.values, ElementsAre(size * size));
  EXPECT_EQ(roundel_wait(handle, 0), ROUNDEL_INVALID_ARGUMENT);
}

TEST_F(CApi, CallbacksMaySubmitButNotWait) {
  struct Chain {
    roundel_request request;
    std::atomic<int> left = 5;
    roundel_status waiting = ROUNDEL_OK;
  } chain{.request = request_for(ROUNDEL_ALLREDUCE, view, "link")};
  chain.request.op = ROUNDEL_MAX;
  chain.request.context = &chain;
  chain.request.on_done = [](void* context, const roundel_error* error) {
    auto& self = *static_cast<Chain*>(context);
    EXPECT_EQ(error, nullptr);
    self.waiting = barrier();
    if (self.left > 1) {
      EXPECT_EQ(roundel_submit(&self.request, nullptr), ROUNDEL_OK);
    }
    --self.left;
  };
  ASSERT_OK(roundel_submit(&chain.request, nullptr));
  while (chain.left > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_EQ(chain.waiting, ROUNDEL_INVALID_ARGUMENT);
}

TEST_F(CApi, ServesSeveralThreadsAtOnce) {
  std::vector<std::jthread> threads;
  for (const char* name : {"a", "b", "c", "d"}) {
    threads.emplace_back([this, name] {
      for (int step = 0; step < 50; ++step) {
        std::int64_t value = *name * step + rank;
        ASSERT_OK(sum(value, name));
        ASSERT_EQ(value, *name * step * size + rank_sum());
      }
    });
  }
}

TEST_F(CApi, GivesATimeoutToThoseWhoWaitAndThoseWhoAreLate) {
  if (size == 1) return expect_working();
  const bool is_late = rank == size - 1;
  if (is_late) await_key("gave up");
  std::int64_t value = 7;
  // Only the first rank gives up, and that ends the others' waits too.
  ASSERT_EQ(sum(value, nullptr, rank == 0 ? 0.05 : ROUNDEL_NO_TIMEOUT), ROUNDEL_TIMEOUT);
  EXPECT_THAT(blamed(), testing::Contains(size - 1));
  EXPECT_EQ(value, 7);
  if (rank == 0) set_key("gave up");
  expect_working();
}

TEST_F(CApi, AbortsFromAnotherThread) {
  std::jthread aborter;
  if (rank == size - 1) aborter = std::jthread([] { roundel_abort("enough"); });
  roundel_status status = ROUNDEL_OK;
  for (std::int64_t value = 0; status == ROUNDEL_OK;) status = sum(value);
  ASSERT_EQ(status, ROUNDEL_ABORTED);
  EXPECT_THAT(blamed(), ElementsAre(size - 1));
  ASSERT_EQ(barrier(), ROUNDEL_ABORTED);
  ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  expect_working();
}

TEST_F(CApi, StopsWaitingWhenTheProgramIsInterrupted) {
  ASSERT_OK(barrier());
  ASSERT_OK(roundel_shutdown());
  static std::atomic<bool> interrupted = false;
  roundel_options options = ROUNDEL_OPTIONS_INIT;
  options.interrupted = [](void*) { return interrupted.exchange(false) ? 1 : 0; };
  ASSERT_OK(roundel_init(&options));
  if (rank == 0) {
    interrupted = true;
    roundel_value* value = nullptr;
    EXPECT_EQ(roundel_store_get("never", ROUNDEL_NO_TIMEOUT, &value), ROUNDEL_INTERRUPTED);
    interrupted = size > 1;
    std::int64_t alone = 0;
    EXPECT_EQ(sum(alone, "alone"), size > 1 ? ROUNDEL_INTERRUPTED : ROUNDEL_OK);
    set_key("done");
  }
  await_key("done");
}

TEST_F(CApi, ShutsDownWithWorkInFlight) {
  const std::string name = "only on rank " + std::to_string(rank);
  const roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, name.c_str());
  roundel_handle handle = 0;
  ASSERT_OK(roundel_submit(&request, &handle));
  ASSERT_OK(barrier());
  ASSERT_OK(roundel_shutdown());
  EXPECT_EQ(roundel_rank(), -1);
  EXPECT_EQ(barrier(), ROUNDEL_NOT_INITIALIZED);

  ASSERT_OK(roundel_init(nullptr));
  expect_working();
  EXPECT_EQ(roundel_wait(handle, 0), ROUNDEL_INVALID_ARGUMENT);
}

TEST_F(CApi, ReusesTheIdsOfRemovedSets) {
  if (size == 1) return expect_working();
  const std::int32_t last = size - 1;
  std::int32_t id = 0;
  ASSERT_OK(roundel_add_process_set({&last, 1}, &id));
  EXPECT_EQ(roundel_add_process_set({&last, 1}, &id), ROUNDEL_INVALID_ARGUMENT);
  ASSERT_OK(roundel_remove_process_set(id));
  EXPECT_EQ(roundel_remove_process_set(ROUNDEL_GLOBAL_PROCESS_SET), ROUNDEL_INVALID_ARGUMENT);

  std::int32_t member = 0;
  std::size_t count = 0;
  ASSERT_OK(roundel_add_process_set({&member, 1}, &id));
  EXPECT_EQ(id, 1);
  member = -1;
  ASSERT_OK(roundel_process_set_ranks(id, &member, 1, &count));
  EXPECT_EQ(member, 0);
  EXPECT_EQ(count, 1U);
}

TEST_F(CApi, LosesNoAdditionToTheStore) {
  std::int64_t one = 1;
  const roundel_value delta = integer(one);
  const auto add = [&] {
    for (int i = 0; i < 50; ++i) ASSERT_OK(roundel_store_add("count", &delta, nullptr));
  };
  std::jthread other(add);
  add();
  other.join();
  ASSERT_OK(barrier());

  roundel_value* total = nullptr;
  ASSERT_OK(roundel_store_get("count", 0, &total));
  EXPECT_EQ(*static_cast<std::int64_t*>(total->tensor.data), 100 * size);
  roundel_value_free(total);
}

}  // namespace
}  // namespace roundel
