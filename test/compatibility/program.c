/* Passes every struct of the C API to the library, and checks the results. Run it on two ranks. */

#include <roundel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition)
#define CALL(call) check((call) == ROUNDEL_OK, #call)

static const int64_t kPair[1] = {2};

static void check(int holds, const char* text) {
  if (holds) return;
  (void)fprintf(stderr, "failed: %s: %s\n", text, roundel_last_error()->message);
  _Exit(1);
}

static roundel_tensor pair_at(void* data) {
  roundel_tensor tensor = ROUNDEL_TENSOR_INIT;
  tensor.data = data;
  tensor.dtype = ROUNDEL_INT32;
  tensor.ndim = 1;
  tensor.shape = kPair;
  return tensor;
}

static roundel_request request_for(roundel_collective collective, const roundel_tensor* inputs) {
  roundel_request request = ROUNDEL_REQUEST_INIT;
  request.collective = collective;
  request.count = 1;
  request.inputs = inputs;
  return request;
}

static void start(void) {
  const int32_t second = 1;
  const roundel_ranks set = {&second, 1};
  roundel_options options = ROUNDEL_OPTIONS_INIT;
  options.process_sets = &set;
  options.process_set_count = 1;
  CALL(roundel_init(&options));
  int32_t member = 0;
  size_t count = 0;
  CALL(roundel_process_set_ranks(1, &member, 1, &count));
  CHECK(count == 1 && member == 1);

  /* The second one shows whether the library writes past the first. */
  roundel_info info[2] = {ROUNDEL_INFO_INIT, ROUNDEL_INFO_INIT};
  CALL(roundel_get_info(info));
  CHECK(info[0].rank == roundel_rank() && info[0].size == 2 && info[0].homogeneous == 1);
  CHECK(info[0].struct_size == sizeof(info[0]) && info[1].struct_size == sizeof(info[1]));
}

static void sum_a_group(int32_t rank) {
  int32_t in[4] = {rank, 1, 2, 3};
  int32_t out[4] = {0};
  const roundel_tensor inputs[2] = {pair_at(in), pair_at(in + 2)};
  const roundel_tensor outputs[2] = {pair_at(out), pair_at(out + 2)};
  roundel_request request = request_for(ROUNDEL_ALLREDUCE, inputs);
  request.count = 2;
  request.outputs = outputs;
  request.op = ROUNDEL_SUM;
  request.postscale = 10;
  roundel_handle handle = 0;
  CALL(roundel_submit(&request, &handle));
  CALL(roundel_wait(handle, ROUNDEL_NO_TIMEOUT));
  CHECK(out[0] == 10 && out[1] == 20 && out[2] == 40 && out[3] == 60);
}

static void* allocate(void* context, size_t index, const roundel_tensor* output) {
  CHECK(index == 0 && output->dtype == ROUNDEL_INT32 && output->shape[0] == 4);
  return context;
}

static void gather_and_send(int32_t rank) {
  int32_t in[2] = {rank, 7};
  int32_t out[4] = {0};
  const roundel_tensor input = pair_at(in);
  roundel_request request = request_for(ROUNDEL_ALLGATHER, &input);
  request.allocate = allocate;
  request.context = out;
  CALL(roundel_run(&request, ROUNDEL_NO_TIMEOUT));
  CHECK(out[0] == 0 && out[1] == 7 && out[2] == 1 && out[3] == 7);

  request = request_for(rank == 1 ? ROUNDEL_SEND : ROUNDEL_RECV, &input);
  request.root = 1 - rank;
  CALL(roundel_run(&request, ROUNDEL_NO_TIMEOUT));
  CHECK(in[0] == 1);

  request = request_for(ROUNDEL_BROADCAST, &input);
  request.name = "w";
  request.root = rank;
  CHECK(roundel_run(&request, ROUNDEL_NO_TIMEOUT) == ROUNDEL_MISMATCH);
  CHECK(strcmp(roundel_last_error()->name, "w") == 0 && roundel_last_error()->rank_count == 2);
}

static void use_the_store(int32_t rank) {
  int32_t numbers[2] = {5, rank};
  const roundel_value value = {ROUNDEL_VALUE_ARRAY, pair_at(numbers)};
  const char* const key = rank == 0 ? "first" : "second";
  roundel_value* stored = NULL;
  CALL(roundel_store_set(key, &value));
  CALL(roundel_store_get(key, ROUNDEL_NO_TIMEOUT, &stored));
  CHECK(memcmp(stored->tensor.data, numbers, sizeof(numbers)) == 0);

  /* A copy that has only this header's fields must be accepted back. */
  const roundel_value copy = *stored;
  int wrote = 0;
  CHECK(copy.tensor.struct_size <= sizeof(copy.tensor));
  CALL(roundel_store_compare_set(key, &copy, &value, &wrote));
  CHECK(wrote == 1);
  roundel_value_free(stored);
}

int main(void) {
  start();
  use_the_store(roundel_rank());
  sum_a_group(roundel_rank());
  gather_and_send(roundel_rank());
  CALL(roundel_shutdown());
  puts("all checks passed");
  return 0;
}
