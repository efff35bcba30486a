// Tests of the collectives that run on every transport and at every job size.

#include <algorithm>
#include <array>
#include <random>

#include "test/support/job.h"

namespace roundel {
namespace {

using Floats = Tensor<float>;
using Integers = Tensor<std::int64_t>;

/// Element counts: empty, around a cache line, around an outbox, and enough for dozens of rounds.
constexpr auto kCounts = std::to_array<std::int64_t>({0, 1, 15, 17, 2047, 2048, 2049, 50'021});

class Collectives : public JobTest {};

TEST_F(Collectives, SumsInPlaceAndOutOfPlace) {
  for (const std::int64_t count : kCounts) {
    auto input = Floats::of({count}, [&](int i) { return i % 1000 + rank; });
    const Floats original = input;
    auto output = Floats::of({count}, [](int) { return -1; });
    const auto total = Floats::of({count}, [&](int i) { return i % 1000 * size + rank_sum(); });
    const roundel_tensor from = input.view();
    const roundel_tensor to = output.view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, from);
    request.outputs = &to;
    ASSERT_OK(run(request));
    ASSERT_TRUE(output == total && input == original) << count;

    request.outputs = nullptr;
    ASSERT_OK(run(request));
    ASSERT_TRUE(input == total) << count;
  }
}

TEST_F(Collectives, AppliesEachFactorOnce) {
  for (const std::int64_t count : kCounts) {
    auto floats = Floats::of({count}, [&](int i) { return (i % 100 + rank) * size; });
    auto integers = Integers::of({count}, [&](int i) { return 4 * i + 1; });
    const std::array views{floats.view(), integers.view()};
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, views.front());
    request.count = views.size();
    request.op = ROUNDEL_AVERAGE;
    request.prescale = 2;
    request.postscale = 0.25;
    ASSERT_OK(run(request));
    const auto mean =
        Floats::of({count}, [&](int i) { return (i % 100 * size + rank_sum()) / 2.0; });
    ASSERT_THAT(floats.values, testing::Pointwise(testing::FloatEq(), mean.values));
    ASSERT_TRUE(integers == Integers::of({count}, [](int i) { return 2 * i; })) << count;
  }
}

TEST_F(Collectives, AddsInRankOrderWhateverTheSizeIfDeterministic) {
  if (test_device != nullptr) GTEST_SKIP() << "NCCL chooses its own order";
  TearDown();
  ::setenv("ROUNDEL_DETERMINISTIC", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  SetUp();
  ::unsetenv("ROUNDEL_DETERMINISTIC");  // NOLINT(concurrency-mt-unsafe)
  const auto value = [](int rank, int i) { return 1.0F / static_cast<float>(3 + i + 1000 * rank); };
  for (const std::int64_t count : kCounts) {
    auto tensor = Floats::of({count}, [&](int i) { return value(rank, i); });
    ASSERT_OK(run(request_for(ROUNDEL_ALLREDUCE, tensor.view())));
    const auto in_order = [&](int i) {
      float total = value(0, i);
      for (int other = 1; other < size; ++other) total += value(other, i);
      return total;
    };
    ASSERT_TRUE(tensor == Floats::of({count}, in_order)) << count;
  }
}

TEST_F(Collectives, ReducesOneColumnAndLeavesTheRest) {
  constexpr std::int64_t kRows = 5000;
  auto matrix = Integers::of({kRows, 3}, [&](int i) { return i + rank; });
  const std::int64_t stride = 3 * sizeof(std::int64_t);
  roundel_tensor column = matrix.view();
  column.data = &matrix.values[1];
  column.ndim = 1;
  column.strides = &stride;
  ASSERT_OK(run(request_for(ROUNDEL_ALLREDUCE, column)));
  const auto expected = [&](int i) { return i % 3 == 1 ? i * size + rank_sum() : i + rank; };
  ASSERT_TRUE(matrix == Integers::of({kRows, 3}, expected));
}

TEST_F(Collectives, ReducesAGroupOfMixedDtypes) {
  auto first = Floats::of({3001}, [&](int) { return rank; });
  auto second = Integers::of({7}, [&](int) { return (std::int64_t{1} << 55) + rank; });
  auto third = Floats::of({2, 5}, [](int i) { return i; });
  const std::array views{first.view(), second.view(), third.view()};
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, views.front());
  request.count = views.size();
  ASSERT_OK(run(request));
  EXPECT_THAT(first.values, testing::Each(static_cast<float>(rank_sum())));
  EXPECT_THAT(second.values, testing::Each((std::int64_t{size} << 55) + rank_sum()));
  EXPECT_TRUE(third == Floats::of({2, 5}, [&](int i) { return i * size; }));
}

TEST_F(Collectives, SumsLongAndShortTensorsThatShareChunks) {
  TearDown();
  staging_bytes = "0";
  SetUp();
  std::vector<Floats> tensors;
  for (const std::int64_t count : {3, 40'001, 5, 2500, 2500, 1, 30'000, 9000, 7}) {
    tensors.push_back(Floats::of({count}, [&](int i) { return count + i + rank; }));
  }
  std::vector<roundel_tensor> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), [](Floats& each) { return each.view(); });
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, views.front());
  request.count = views.size();
  ASSERT_OK(run(request));
  for (const Floats& tensor : tensors) {
    const std::int64_t count = tensor.shape.front();
    const auto total = [&](int i) { return (count + i) * size + rank_sum(); };
    ASSERT_TRUE(tensor == Floats::of({count}, total)) << count;
  }
}

TEST_F(Collectives, BroadcastsFromEveryRoot) {
  for (int root = 0; root < size; ++root) {
    for (const std::int64_t count : kCounts) {
      auto tensor = Integers::of({count}, [&](int i) { return i * 10 + rank; });
      const roundel_tensor view = tensor.view();
      roundel_request request = request_for(ROUNDEL_BROADCAST, view);
      request.root = root;
      ASSERT_OK(run(request));
      ASSERT_TRUE(tensor == Integers::of({count}, [&](int i) { return i * 10 + root; })) << count;
    }
  }
}

TEST_F(Collectives, CopiesTensorsLargerThanTheCache) {
  if (test_device != nullptr) GTEST_SKIP() << "only a processor's copies change with the size";
  TearDown();
  staging_bytes = "0";
  SetUp();
  // Odd, so that the shards are not aligned to vectors.
  const int shard = ((2 << 20) / size + 1) | 1;
  auto input = Floats::of({std::int64_t{size} * shard}, [&](int i) { return i + rank; });
  Floats output;
  roundel_tensor view = input.view();
  roundel_request request = request_for(ROUNDEL_ALLTOALL, view);
  request.allocate = &Floats::allocate;
  request.context = &output;
  ASSERT_OK(run(request));
  ASSERT_TRUE(output ==
              Floats::of(input.shape, [&](int i) { return rank * shard + i % shard + i / shard; }));

  const std::int64_t rows = shard;
  view.shape = &rows;
  request.collective = ROUNDEL_ALLGATHER;
  ASSERT_OK(run(request));
  ASSERT_TRUE(output == Floats::of(input.shape, [&](int i) { return i % shard + i / shard; }));

  ASSERT_OK(run(request_for(ROUNDEL_BROADCAST, input.view())));
  ASSERT_TRUE(input == Floats::of(input.shape, [](int i) { return i; }));
}

TEST_F(Collectives, SendsTensorsAroundARing) {
  if (size == 1) GTEST_SKIP() << "it takes two";
  const int before = (rank + size - 1) % size;
  for (const std::int64_t count : kCounts) {
    auto sent = Integers::of({count}, [&](int i) { return i * 10 + rank; });
    auto received = Integers::of({count}, [](int) { return -1; });
    const std::array views{sent.view(), received.view()};
    roundel_request send = request_for(ROUNDEL_SEND, views.front());
    roundel_request receive = request_for(ROUNDEL_RECV, views.back());
    send.root = (rank + 1) % size;
    receive.root = before;
    roundel_handle handle = 0;
    ASSERT_OK(roundel_submit(&send, &handle));
    ASSERT_OK(run(receive));
    ASSERT_OK(roundel_wait(handle, ROUNDEL_NO_TIMEOUT));
    ASSERT_TRUE(received == Integers::of({count}, [&](int i) { return i * 10 + before; })) << count;
    ASSERT_TRUE(sent == Integers::of({count}, [&](int i) { return i * 10 + rank; })) << count;
  }
}

TEST_F(Collectives, GathersUnevenRows) {
  const auto rows_of = [](int rank) { return rank % 3 == 1 ? 0 : 700 * rank + 1; };
  const auto input_of = [&](int rank) {
    return Integers::of({rows_of(rank), 3}, [=](int i) { return i * 10 + rank; });
  };
  Integers input = input_of(rank);
  Integers output;
  const roundel_tensor view = input.view();
  roundel_request request = request_for(ROUNDEL_ALLGATHER, view);
  request.allocate = &Integers::allocate;
  request.context = &output;
  ASSERT_OK(run(request));

  Integers expected{{0, 3}, {}};
  for (int other = 0; other < size; ++other) {
    expected.shape[0] += rows_of(other);
    std::ranges::copy(input_of(other).values, std::back_inserter(expected.values));
  }
  ASSERT_TRUE(output == expected);
}

TEST_F(Collectives, SendsUnevenSplitsFromAllToAll) {
  const auto rows = [](int from, int to) { return (from + 2 * to) % 4 * 611; };
  const auto append = [&](Integers& tensor, int from, int to) {
    tensor.shape[0] += rows(from, to);
    for (int i = 0; i < rows(from, to); ++i) tensor.values.push_back(i * 100 + from * 10 + to);
  };
  Integers input{{0}, {}};
  Integers expected{{0}, {}};
  Shape splits;
  Shape expected_splits;
  for (int other = 0; other < size; ++other) {
    append(input, rank, other);
    append(expected, other, rank);
    splits.push_back(rows(rank, other));
    expected_splits.push_back(rows(other, rank));
  }

  Integers output;
  Shape received(splits.size(), -1);
  const roundel_tensor view = input.view();
  roundel_request request = request_for(ROUNDEL_ALLTOALL, view);
  request.splits = splits.data();
  request.split_count = splits.size();
  request.received_splits = received.data();
  request.allocate = &Integers::allocate;
  request.context = &output;
  ASSERT_OK(run(request));
  EXPECT_TRUE(output == expected);
  EXPECT_EQ(received, expected_splits);
}

TEST_F(Collectives, ScattersExtraRowsToTheFirstMembers) {
  for (const int rows : {0, 1, size + 1, 4001}) {
    const int mine = rows / size + (rank < rows % size ? 1 : 0);
    const int before = rows / size * rank + std::min(rank, rows % size);
    auto input = Integers::of({rows, 2}, [&](int i) { return i + rank; });
    auto output = Integers::of({mine, 2}, [](int) { return -1; });
    const roundel_tensor from = input.view();
    const roundel_tensor to = output.view();
    roundel_request request = request_for(ROUNDEL_REDUCESCATTER, from);
    request.outputs = &to;
    ASSERT_OK(run(request));
    const auto expected = [&](int i) { return (2 * before + i) * size + rank_sum(); };
    ASSERT_TRUE(output == Integers::of({mine, 2}, expected)) << rows;
  }
}

TEST_F(Collectives, RunsOverlappingSetsSubmittedInAnyOrder) {
  std::vector<std::vector<std::int32_t>> sets;
  for (int first = 0; size > 2 && first < size; ++first)
    sets.push_back({first, (first + 1) % size});
  if (size > 3) sets.push_back({0, 2, 3});
  if (size > 1) sets.push_back({size - 1});

  struct Job {
    std::int32_t set;
    std::string name;
    Integers tensor;
    Integers expected;
    roundel_handle handle = 0;
  };
  std::vector<Job> jobs;
  const auto add_jobs = [&](std::int32_t set, int total) {
    for (int i = 0; i < 12; ++i) {
      jobs.push_back({set, std::to_string(i),
                      Integers::of({400L * i}, [&](int) { return i * rank; }),
                      Integers::of({400L * i}, [&](int) { return i * total; })});
    }
  };
  add_jobs(ROUNDEL_GLOBAL_PROCESS_SET, rank_sum());
  for (const auto& ranks : sets) {
    std::int32_t id = 0;
    ASSERT_OK(roundel_add_process_set({ranks.data(), ranks.size()}, &id));
    if (std::ranges::count(ranks, rank) != 0) add_jobs(id, std::reduce(ranks.begin(), ranks.end()));
  }

  std::ranges::shuffle(jobs, std::mt19937(static_cast<unsigned>(rank)));
  for (Job& job : jobs) {
    const roundel_tensor view = job.tensor.view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view, job.name.c_str());
    request.process_set = job.set;
    ASSERT_OK(roundel_submit(&request, &job.handle));
  }
  for (Job& job : jobs) {
    ASSERT_OK(roundel_wait(job.handle, ROUNDEL_NO_TIMEOUT));
    EXPECT_TRUE(job.tensor == job.expected) << job.name << " in set " << job.set;
  }
}

TEST_F(Collectives, TakesTheAdasumOfEachTensor) {
  // Equal vectors give their mean, and orthogonal ones their sum.
  auto equal = Floats::of({5000}, [](int i) { return i % 7; });
  auto orthogonal = Floats::of({3001}, [&](int i) { return i % size == rank ? i : 0; });
  const std::array views{equal.view(), orthogonal.view()};
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, views.front());
  request.count = views.size();
  request.op = ROUNDEL_ADASUM;
  request.postscale = 2;
  ASSERT_OK(run(request));
  EXPECT_TRUE(equal == Floats::of({5000}, [](int i) { return 2 * (i % 7); }));
  EXPECT_TRUE(orthogonal == Floats::of({3001}, [](int i) { return 2 * i; }));
}

TEST_F(Collectives, ContinuesWithoutRanksThatHaveJoined) {
  // Rank r joins after step r, so in step s the ranks from s upward are active.
  for (int step = 0; step <= rank; ++step) {
    const int active = size - step;
    auto tensor = Floats::of({30'000}, [&](int i) { return i % 100 * size; });
    roundel_tensor view = tensor.view();
    roundel_request request = request_for(ROUNDEL_ALLREDUCE, view);
    request.op = ROUNDEL_AVERAGE;
    ASSERT_OK(run(request));
    const auto mean = Floats::of({30'000}, [&](int i) { return i % 100 * active; });
    ASSERT_THAT(tensor.values, testing::Pointwise(testing::FloatEq(), mean.values)) << step;

    auto input = Integers::of({900L * size}, [&](int) { return rank; });
    Integers output;
    view = input.view();
    request = request_for(ROUNDEL_ALLTOALL, view);
    request.allocate = &Integers::allocate;
    request.context = &output;
    ASSERT_OK(run(request));
    ASSERT_TRUE(output == Integers::of({900L * active}, [&](int i) { return step + i / 900; }));
    request.collective = ROUNDEL_ALLGATHER;
    ASSERT_OK(run(request));
    ASSERT_TRUE(output ==
                Integers::of({900L * size * active}, [&](int i) { return step + i / 900 / size; }));

    input = Integers::of({900L * size}, [](int i) { return i; });
    view = input.view();
    output = Integers::of({900}, [](int) { return -1; });
    const roundel_tensor shard = output.view();
    request = request_for(ROUNDEL_REDUCESCATTER, view);
    request.outputs = &shard;
    ASSERT_OK(run(request));
    ASSERT_TRUE(output == Integers::of({900}, [&](int i) { return (900 * rank + i) * active; }));

    request = request_for(ROUNDEL_BROADCAST, shard);
    ASSERT_EQ(run(request), step == 0 ? ROUNDEL_OK : ROUNDEL_MISMATCH);
    output.values.back() = rank;
    request.root = size - 1;
    ASSERT_OK(run(request));
    ASSERT_EQ(output.values.back(), size - 1);
  }
  std::int32_t last = -1;
  ASSERT_OK(roundel_join(ROUNDEL_GLOBAL_PROCESS_SET, ROUNDEL_NO_TIMEOUT, &last));
  EXPECT_EQ(last, size - 1);
}

TEST_F(Collectives, ContinuesWhenOneRankCannotAllocateItsOutput) {
  auto input = Integers::of({3000}, [&](int) { return rank; });
  Integers output;
  const roundel_tensor view = input.view();
  roundel_request request = request_for(ROUNDEL_ALLGATHER, view);
  request.context = &output;
  request.allocate = &Integers::allocate;
  if (rank != 0) {
    ASSERT_OK(run(request));
    EXPECT_EQ(output.values.front(), 0);
    EXPECT_EQ(output.values.back(), size - 1);
    return;
  }
  request.allocate = [](void*, std::size_t, const roundel_tensor*) -> void* { return nullptr; };
  EXPECT_EQ(run(request), ROUNDEL_SYSTEM_ERROR);
  EXPECT_THAT(last_message(), testing::HasSubstr("cannot allocate"));
}

TEST_F(Collectives, WorksAgainAfterAnAbortInTheMiddleOfATransfer) {
  for (int attempt = 0; attempt < 6; ++attempt) {
    auto input = Integers::of({20'000}, [&](int) { return attempt; });
    Integers output;
    const roundel_tensor view = input.view();
    roundel_request request = request_for(ROUNDEL_ALLGATHER, view);
    request.context = &output;
    request.allocate = &Integers::allocate;
    if (rank == attempt % size) {
      // When this callback runs, the other ranks are already sending.
      request.allocate = [](void* context, std::size_t index, const roundel_tensor* like) {
        roundel_abort("on purpose");
        return Integers::allocate(context, index, like);
      };
    }
    ASSERT_EQ(run(request), ROUNDEL_ABORTED);
    EXPECT_THAT(last_message(), testing::HasSubstr("on purpose"));
    ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));

    auto tensor = Integers::of({5000}, [&](int i) { return i + rank; });
    ASSERT_OK(run(request_for(ROUNDEL_ALLREDUCE, tensor.view())));
    ASSERT_TRUE(tensor == Integers::of({5000}, [&](int i) { return i * size + rank_sum(); }));
    // Synchronize, because the next abort would fail a rank that is still in this allreduce.
    ASSERT_OK(roundel_reset(ROUNDEL_NO_TIMEOUT, nullptr));
  }
}

}  // namespace
}  // namespace roundel
