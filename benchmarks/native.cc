// Times Roundel's C API, plain MPI and memcpy for each float count on the command line. For each
// count, rank 0 prints a line of median seconds: Roundel's allreduce, MPI's blocking and
// nonblocking allreduce, the copy, then both libraries' allgather and broadcast. If the count is
// divisible by the number of ranks, alltoall and reducescatter follow.

#include <mpi.h>
#include <roundel.h>

#include <algorithm>
#include <boost/align/aligned_allocator.hpp>
#include <chrono>
#include <cstdio>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

/// Aligned like PyTorch's tensors. On some processors, two blocks whose alignment differs by 16
/// bytes make memcpy, and therefore MPI, many times slower.
using Floats = std::vector<float, boost::alignment::aligned_allocator<float, 64>>;

class Case {
 public:
  explicit Case(int count)
      : count_(count),
        values_(static_cast<std::size_t>(count)),
        gathered_(values_.size() * static_cast<std::size_t>(size_)) {}

  void print_times() {
    const auto sum = static_cast<float>(size_ * (size_ + 1)) / 2;
    const auto last = static_cast<float>(size_);
    float* const data = values_.data();
    auto* const world = MPI_COMM_WORLD;
    float* const out = gathered_.data();
    const int shard = count_ / size_;
    float& whole_end = values_.back();
    float& gathered_end = gathered_.back();
    float& exchanged_end = gathered_[values_.size() - 1];
    float& shard_start = gathered_.front();
    std::vector seconds{
        median([&] { run(ROUNDEL_ALLREDUCE); }, whole_end, sum),
        median([&] { MPI_Allreduce(MPI_IN_PLACE, data, count_, MPI_FLOAT, MPI_SUM, world); },
               whole_end, sum),
        median([&] { nonblocking_allreduce(); }, whole_end, sum),
        median([&] { std::ranges::copy(values_, gathered_.end() - count_); }, gathered_end,
               static_cast<float>(rank_ + 1)),
        median([&] { run(ROUNDEL_ALLGATHER); }, gathered_end, last),
        median([&] { MPI_Allgather(data, count_, MPI_FLOAT, out, count_, MPI_FLOAT, world); },
               gathered_end, last),
        median([&] { run(ROUNDEL_BROADCAST); }, whole_end, 1),
        median([&] { MPI_Bcast(data, count_, MPI_FLOAT, 0, world); }, whole_end, 1)};
    if (shard * size_ == count_) {
      seconds.insert(
          seconds.end(),
          {median([&] { run(ROUNDEL_ALLTOALL); }, exchanged_end, last),
           median([&] { MPI_Alltoall(data, shard, MPI_FLOAT, out, shard, MPI_FLOAT, world); },
                  exchanged_end, last),
           median([&] { run(ROUNDEL_REDUCESCATTER); }, shard_start, sum),
           median([&] { MPI_Reduce_scatter_block(data, out, shard, MPI_FLOAT, MPI_SUM, world); },
                  shard_start, sum)});
    }
    if (rank_ != 0) return;
    for (const double each : seconds) std::printf("%g ", each);
    std::printf("\n");
  }

 private:
  void nonblocking_allreduce() {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, values_.data(), count_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                   &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  }

  void run(roundel_collective collective) {
    const std::int64_t extent = count_;
    roundel_tensor tensor = ROUNDEL_TENSOR_INIT;
    tensor.data = values_.data();
    tensor.ndim = 1;
    tensor.shape = &extent;
    roundel_request request = ROUNDEL_REQUEST_INIT;
    request.collective = collective;
    request.name = "values";
    request.count = 1;
    request.inputs = &tensor;
    const std::int64_t rows = count_ / size_;
    roundel_tensor shard = tensor;
    shard.data = gathered_.data();
    shard.shape = &rows;
    if (collective == ROUNDEL_REDUCESCATTER) request.outputs = &shard;
    request.op = ROUNDEL_SUM;
    request.allocate = [](void* memory, std::size_t, const roundel_tensor*) { return memory; };
    request.context = gathered_.data();
    if (roundel_run(&request, ROUNDEL_NO_TIMEOUT) != ROUNDEL_OK) {
      throw std::runtime_error(roundel_last_error()->message);
    }
  }

  /// Returns the slowest rank's median seconds. Each call must leave `expected` in `result`.
  double median(const std::function<void()>& call, float& result, float expected) {
    std::vector<double> seconds(count_ > (1 << 20) ? 11 : 201);
    for (double& sample : seconds) {
      result = 0;
      std::ranges::fill(values_, static_cast<float>(rank_ + 1));
      MPI_Barrier(MPI_COMM_WORLD);
      const auto start = std::chrono::steady_clock::now();
      call();
      sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (result != expected) throw std::runtime_error("a result is wrong");
    }
    std::ranges::sort(seconds);
    double middle = seconds[seconds.size() / 2];
    MPI_Allreduce(MPI_IN_PLACE, &middle, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return middle;
  }

  int rank_ = roundel_rank();
  int size_ = roundel_size();
  int count_;
  Floats values_;
  Floats gathered_;
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  if (roundel_init(nullptr) != ROUNDEL_OK) throw std::runtime_error(roundel_last_error()->message);
  for (const char* count : std::span(argv, static_cast<std::size_t>(argc)).subspan(1)) {
    Case(std::stoi(count)).print_times();
  }
  roundel_shutdown();
  MPI_Finalize();
}
