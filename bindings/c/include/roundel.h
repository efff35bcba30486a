/* Roundel: collective operations between the processes of a job.
 *
 * This is the whole interface of the library. It is C99, and no exception crosses it.
 *
 * Any thread may call any function. One that can fail returns a status, and leaves the details in
 * `roundel_last_error`.
 *
 * A struct that the caller fills starts with `struct_size`, so that later versions can append
 * fields. Initialize it with its ROUNDEL_..._INIT macro, which also sets the defaults. A program
 * built against an older header keeps working without a rebuild: the fields that its structs lack
 * get their defaults.
 */
#ifndef ROUNDEL_H
#define ROUNDEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ROUNDEL_API __attribute__((visibility("default")))

/* ---------------------------------------------------------------------------------------------
 * Errors
 */

typedef int32_t roundel_status;
enum {
  ROUNDEL_OK = 0,
  /* An argument or a setting was refused. Nothing has changed. */
  ROUNDEL_INVALID_ARGUMENT = 1,
  /* Before init, after shutdown, or in the child of a fork. */
  ROUNDEL_NOT_INITIALIZED = 2,
  /* The ranks disagree about this operation. The job goes on. */
  ROUNDEL_MISMATCH = 3,
  /* Blocked ranks were waiting for each other. The job goes on. */
  ROUNDEL_DEADLOCK = 4,
  /* Some ranks did not call in time. They get this status too when they call. The job goes on. */
  ROUNDEL_TIMEOUT = 5,
  /* See `roundel_abort`. */
  ROUNDEL_ABORTED = 6,
  /* Another rank died, froze or left. */
  ROUNDEL_PEER_LOST = 7,
  /* See `roundel_options.interrupted`. */
  ROUNDEL_INTERRUPTED = 8,
  /* The system refused something, such as memory. */
  ROUNDEL_SYSTEM_ERROR = 9,
  /* With ROUNDEL_FINITE_CHECK=raise: a reduced gradient is NaN or infinite. The job goes on. */
  ROUNDEL_NOT_FINITE = 10
};

typedef struct roundel_error {
  roundel_status status;
  /* Names the operation, the ranks, their hosts and the cause. */
  const char* message;
  /* The operation's name or the store's key; empty if there is none. */
  const char* name;
  /* The ranks that caused the error. */
  const int32_t* ranks;
  size_t rank_count;
} roundel_error;

/* The calling thread's latest failure. Never null, and valid until that thread's next failure. */
ROUNDEL_API const roundel_error* roundel_last_error(void);

/* Timeouts are in seconds, and this value means no timeout. A wait still ends when a peer is lost,
 * when ranks deadlock, or at the stall deadline. */
#define ROUNDEL_NO_TIMEOUT (-1.0)

/* ---------------------------------------------------------------------------------------------
 * The job
 */

/* "major.minor.patch" */
ROUNDEL_API const char* roundel_version(void);
/* Whether this installation has the Open MPI plugin. */
ROUNDEL_API int roundel_mpi_built(void);
/* The NCCL_VERSION_CODE that the NCCL plugin was built with, or 0 if there is no plugin. */
ROUNDEL_API int roundel_nccl_built(void);

typedef struct roundel_ranks {
  const int32_t* ranks;
  size_t count;
} roundel_ranks;

/* What a language binding knows about its threads. Threads are given by their kernel ids. */
typedef struct roundel_threads {
  /* Lines of text for stall warnings, deadlocks and timeouts, or null. */
  const char* stacks;
  /* A rank is not deadlocked while it has an active thread. One of these is active unless it waits
   * for a lock or a condition without a timeout. A thread in neither list may also wait in poll or
   * select, or sleep. Without this list, a sleeping thread is active. */
  const int32_t* program;
  size_t program_count;
  /* These never call a collective, and so never count as active. */
  const int32_t* background;
  size_t background_count;
  /* Nonzero if the binding knows of an active thread, such as one that waits for a timer. */
  int32_t is_active;
} roundel_threads;

typedef struct roundel_options {
  size_t struct_size;
  /* Process sets that exist from the start, with ids 1, 2, ... All ranks must give the same list.
   * A set that repeats an earlier one, or the global set, is skipped. */
  const roundel_ranks* process_sets;
  size_t process_set_count;
  /* If not null, a thread that is blocked in any function of this library calls it about ten times
   * a second. Nonzero makes that function give up, as at a timeout, with ROUNDEL_INTERRUPTED. */
  int (*interrupted)(void* context);
  void* context;
  /* If not empty, the job is only these of the launcher's ranks, numbered in this order. Each of
   * them must give the same list. On several hosts, this needs Open MPI. */
  roundel_ranks members;
  /* If not null, a thread of the library calls it with `context` when this rank is late or is being
   * inspected. It fills in `threads`, which is zeroed, and should return within about 0.2 s. The
   * memory that it points to must stay valid until the next call. */
  void (*describe_threads)(void* context, roundel_threads* threads);
} roundel_options;
#define ROUNDEL_OPTIONS_INIT {sizeof(roundel_options), NULL, 0, NULL, NULL, {NULL, 0}, NULL}

/* Joins the job that the launcher describes in the environment, and returns once all ranks have.
 * Without a launcher the process is a job of one. Does nothing if it is initialised already.
 * `options` may be null. */
ROUNDEL_API roundel_status roundel_init(const roundel_options* options);

/* Leaves the job. Operations that are already agreed are finished. Any other operation that needs
 * this rank fails on all its members. Afterwards no tensor is in use, no handle is valid, and
 * `roundel_init` works again. The library calls this at exit if the program has not.
 *
 * Rank 0's process goes on serving the store and the other ranks' process sets in the background.
 * When it exits with status 0, it waits for the others to leave. Any other status ends the job. */
ROUNDEL_API roundel_status roundel_shutdown(void);

/* Like `roundel_shutdown`, but on rank 0 it returns only once all other ranks have left. A process
 * that ends without running exit handlers, as by `_exit`, needs this. */
ROUNDEL_API roundel_status roundel_retire(void);

ROUNDEL_API int roundel_is_initialized(void);

/* Both are -1 if Roundel is not initialised. */
ROUNDEL_API int32_t roundel_rank(void);
ROUNDEL_API int32_t roundel_size(void);

typedef struct roundel_info {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  /* Among the ranks of this host. */
  int32_t local_rank;
  int32_t local_size;
  /* Among the ranks that have this local rank. */
  int32_t cross_rank;
  int32_t cross_size;
  /* Whether all hosts have the same number of ranks. */
  int32_t homogeneous;
  /* Whether MPI is initialised, and whether with MPI_THREAD_MULTIPLE. */
  int32_t mpi_enabled;
  int32_t mpi_multithreaded;
} roundel_info;
#define ROUNDEL_INFO_INIT {sizeof(roundel_info), 0, 0, 0, 0, 0, 0, 0, 0, 0}

ROUNDEL_API roundel_status roundel_get_info(roundel_info* info);

/* Makes all pending and later collectives, on all ranks, fail with ROUNDEL_ABORTED and `reason`.
 * Does not wait. The outputs of a collective that fails hold no meaningful values. */
ROUNDEL_API roundel_status roundel_abort(const char* reason);
/* Once all ranks have called it, undoes an abort, and discards the errors that late ranks have not
 * received yet. If `undid_abort` is not null, it is set to whether there was an abort. */
ROUNDEL_API roundel_status roundel_reset(double timeout, int* undid_abort);

/* On rank 0, closes the current timeline, if any, and starts a new one at `path` unless `path`
 * is null. On other ranks it does nothing. */
ROUNDEL_API roundel_status roundel_switch_timeline(const char* path);

/* On rank 0 of a job with ROUNDEL_REPORT=1: the counters so far, as a JSON object with the fields
 * that docs/reference/formats.md lists. The text is valid until this thread calls the function
 * again. */
ROUNDEL_API roundel_status roundel_report(const char** json);

/* ---------------------------------------------------------------------------------------------
 * Rendezvous
 *
 * For a program that has its own channel between the processes, such as PyTorch's store, and sets
 * ROUNDEL_RENDEZVOUS itself. These functions do not need `roundel_init`.
 */

/* Stores an opaque text in `id` that is equal for the processes that share a kernel and a network
 * namespace. Such processes can rendezvous at a Unix socket, "@name", and need no TCP port. The
 * text is valid until the calling thread calls this function again. */
ROUNDEL_API roundel_status roundel_machine_id(const char** id);

/* Reserves a free TCP port on all addresses of this host until the process exits, and stores its
 * number in `port`. Rank 0 can listen there, and other users cannot. The port refuses connections
 * while nothing listens. */
ROUNDEL_API roundel_status roundel_reserve_port(uint16_t* port);

/* ---------------------------------------------------------------------------------------------
 * Process sets
 */

enum { ROUNDEL_GLOBAL_PROCESS_SET = 0 };

/* Every rank of the job, member or not, must call these two, in the same order. A new set gets the
 * lowest free id. Removing a set fails the operations on it that are not agreed yet. */
ROUNDEL_API roundel_status roundel_add_process_set(roundel_ranks members, int32_t* id);
ROUNDEL_API roundel_status roundel_remove_process_set(int32_t id);

/* Stores the set's size in `count`, and up to `capacity` of its ranks, in order, in `ranks`. */
ROUNDEL_API roundel_status roundel_process_set_ranks(int32_t id, int32_t* ranks, size_t capacity,
                                                     size_t* count);

/* ---------------------------------------------------------------------------------------------
 * Groups
 *
 * A group is a process set that behaves like a communicator of MPI or NCCL, and its id goes
 * wherever that of a process set does. Only its members create it, and several groups may have the
 * same ranks.
 *
 * A group's collectives match in the order of their calls, and take effect in that order, even if
 * they share tensors. Their names may repeat, and must be equal on all members. Sends and receives
 * match by name and then by order. Submitting blocks while an earlier call that uses the same
 * memory is unfinished, if one of the two is a send or a receive.
 *
 * A CUDA call that repeats an earlier one is launched as a plan, if it can be one. Submitting it
 * blocks until this rank's earlier CUDA calls on groups are agreed.
 */

enum { ROUNDEL_FIRST_GROUP = 1 << 30 };

/* Blocks until all `members` have called it with the same `name`, which may be null. The id is at
 * least ROUNDEL_FIRST_GROUP, and is not used again in this job. */
ROUNDEL_API roundel_status roundel_group_create(roundel_ranks members, const char* name,
                                                double timeout, int32_t* id);
/* Does not wait. The group's operations that need this rank and are not agreed yet fail. The group
 * is freed once all members have destroyed it. */
ROUNDEL_API roundel_status roundel_group_destroy(int32_t id);
/* Lets the group's operations wait for a late rank for at least this long, even if the job's stall
 * deadline, or for plans its NCCL timeout, is shorter. One member's call is enough. */
ROUNDEL_API roundel_status roundel_group_extend_deadline(int32_t id, double timeout);

/* ---------------------------------------------------------------------------------------------
 * Collectives
 */

typedef int32_t roundel_dtype;
enum {
  ROUNDEL_BOOL = 0, /* One byte, 0 or 1. */
  ROUNDEL_INT8 = 1,
  ROUNDEL_UINT8 = 2,
  ROUNDEL_INT16 = 3,
  ROUNDEL_UINT16 = 4,
  ROUNDEL_INT32 = 5,
  ROUNDEL_UINT32 = 6,
  ROUNDEL_INT64 = 7,
  ROUNDEL_UINT64 = 8,
  ROUNDEL_FLOAT16 = 9,
  ROUNDEL_BFLOAT16 = 10,
  ROUNDEL_FLOAT32 = 11,
  ROUNDEL_FLOAT64 = 12,
  ROUNDEL_COMPLEX64 = 13,
  ROUNDEL_COMPLEX128 = 14,
  /* These can be moved, but not reduced. */
  ROUNDEL_FLOAT8_E4M3FN = 15,
  ROUNDEL_FLOAT8_E4M3FNUZ = 16,
  ROUNDEL_FLOAT8_E5M2 = 17,
  ROUNDEL_FLOAT8_E5M2FNUZ = 18,
  ROUNDEL_FLOAT8_E8M0FNU = 19
};

/* The bytes of one element; 0 if the dtype is unknown. */
ROUNDEL_API size_t roundel_dtype_size(roundel_dtype dtype);

/* A tensor in host memory, unless its request says otherwise. Ranks may lay the same tensor out
 * differently. */
typedef struct roundel_tensor {
  size_t struct_size;
  /* The element with all indices 0. May be null if there are no elements. */
  void* data;
  roundel_dtype dtype;
  int32_t ndim;
  const int64_t* shape;
  /* In bytes, and of any sign. Null means dense and row-major. */
  const int64_t* strides;
} roundel_tensor;
#define ROUNDEL_TENSOR_INIT {sizeof(roundel_tensor), NULL, ROUNDEL_FLOAT32, 0, NULL, NULL}

/* Below, N is the size of the process set, and a row is a step along the first dimension. */
typedef int32_t roundel_collective;
enum {
  /* Each member gets postscale * op(prescale * input), the same bit for bit. */
  ROUNDEL_ALLREDUCE = 0,
  /* Each member gets all members' rows, in rank order. Members may have different numbers. */
  ROUNDEL_ALLGATHER = 1,
  /* Each member gets the root's input. */
  ROUNDEL_BROADCAST = 2,
  /* Member m gets the m-th split of each member's rows, in rank order. It takes one tensor. */
  ROUNDEL_ALLTOALL = 3,
  /* A Sum or Average of d rows, of which each member gets d / N, and the first d % N one more.
   * In a group it has the other ops too, except Adasum. */
  ROUNDEL_REDUCESCATTER = 4,
  /* Done once all members have submitted it, and this rank's GPU has finished the operations that
   * were agreed or launched before it. It takes no tensors. */
  ROUNDEL_BARRIER = 5,
  /* A send's inputs go to the outputs of a receive. Only their two ranks take part, and each gives
   * the other as `root`. They pair by process set, direction and name. Nothing is buffered, so a
   * send is not done until its receive has been submitted. */
  ROUNDEL_SEND = 6,
  ROUNDEL_RECV = 7,
  /* An allreduce of which only the root gets the result. */
  ROUNDEL_REDUCE = 8,
  /* The root's output gets each member's input, as its parts. It takes one tensor. */
  ROUNDEL_GATHER = 9,
  /* Each member's output gets its part of the root's input. It takes one tensor. */
  ROUNDEL_SCATTER = 10
};

/* Bools have Min, Max and Product. Complex numbers have Average, Sum and Product. Only real floats
 * have Adasum, and only integers and bools have the bitwise ops. */
typedef int32_t roundel_op;
enum {
  ROUNDEL_AVERAGE = 0,
  ROUNDEL_SUM = 1,
  /* Of each tensor, pairwise up a tree: (1 - a.b / 2 a.a) a + (1 - a.b / 2 b.b) b. */
  ROUNDEL_ADASUM = 2,
  ROUNDEL_MIN = 3,
  ROUNDEL_MAX = 4,
  ROUNDEL_PRODUCT = 5,
  ROUNDEL_BIT_AND = 6,
  ROUNDEL_BIT_OR = 7,
  ROUNDEL_BIT_XOR = 8
};

typedef int32_t roundel_device;
enum { ROUNDEL_CPU = 0, ROUNDEL_CUDA = 1 };

/* One operation. The request, and the names, shapes and splits that it points to, are copied. The
 * tensors' data and `received_splits` are in use until the operation is done.
 *
 * The two callbacks run on a thread of the library, or on one that is waiting in it. They block
 * this rank's other operations, so they must be brief. They may submit, but not wait. */
typedef struct roundel_request {
  size_t struct_size;
  roundel_collective collective;
  int32_t process_set;
  /* Members match operations by collective and name, in whatever order they submit them. A name
   * can be used again once its operation is done and this rank has since waited, polled or been
   * called back. Operations without a name (null or empty) match in the order of submission. */
  const char* name;

  /* Several tensors make a group, which is agreed on and done as one. */
  size_t count;
  const roundel_tensor* inputs;
  /* Null means in place, for an allreduce, broadcast, reduce or receive. An output must either be
   * exactly its input's memory, or overlap nothing that is in use. See also `output_parts`. */
  const roundel_tensor* outputs;
  /* Allgather, alltoall: if not null, it replaces `outputs`. It is called for each output once its
   * shape is known, with a null `data`. It must return dense memory, which the caller goes on
   * owning. Returning null fails the operation on this rank, unless the output is empty. For over
   * 64 MiB on the CPU, it ends the job. */
  void* (*allocate)(void* context, size_t index, const roundel_tensor* output);

  /* Allreduce, reducescatter, reduce. */
  roundel_op op;
  double prescale;
  double postscale;
  /* A rank of the job, not an index in the set. */
  int32_t root;
  /* Alltoall: the rows for each of the N members. Null means equal parts. */
  const int64_t* splits;
  size_t split_count;
  /* Alltoall: if not null, N entries that get the rows that came from each member. */
  int64_t* received_splits;

  /* If not null, called exactly once when a submitted operation is done, with null on success. */
  void (*on_done)(void* context, const roundel_error* error);
  void* context;

  /* The device of all tensors, and of the memory from `allocate`. The members must agree on it. */
  roundel_device device;
  /* CUDA: the GPU's ordinal. A rank may use only one GPU until it shuts down. Addresses and strides
   * there must be multiples of the size of an element, or of its real part. */
  int32_t device_index;
  /* CUDA: a cudaStream_t of the GPU's primary context, where null is the legacy default stream. The
   * operation starts after the work that is on the stream at submission, and when `allocate`
   * returns. The stream must exist until the handle is waited for, or the operation is done.
   *
   * If the stream is being captured, the operation is added to the CUDA graph as a plan (see
   * below), and is done at once. Submitting then blocks until all members have captured the
   * operation for the first time. */
  void* stream;
  /* CUDA: if not null, the stream on which the memory from `allocate` becomes usable. The operation
   * then waits for that stream when `allocate` returns, and not for later work on `stream`. */
  void* allocation_stream;

  /* Some tensors have a part for each member: the input of a reducescatter, alltoall or scatter,
   * and the output of an allgather, alltoall or gather. Such a tensor may be given as N separate
   * ones, in rank order, which may differ in size except in a gather or scatter. Given whole, an
   * output has N equal parts. Only a part's dtype and number of elements must fit. If a member
   * sends another number, the operation fails on this rank. On the CPU, these inputs and outputs
   * may overlap. */
  const roundel_tensor* input_parts;
  size_t input_part_count;
  /* N for each of the `count` inputs. */
  const roundel_tensor* output_parts;
  size_t output_part_count;
  /* Receive: if not null, any member may be the sender. It gets that rank, and is in use until
   * then. */
  int32_t* source;
} roundel_request;
#define ROUNDEL_REQUEST_INIT   \
  {sizeof(roundel_request),    \
   ROUNDEL_ALLREDUCE,          \
   ROUNDEL_GLOBAL_PROCESS_SET, \
   NULL,                       \
   0,                          \
   NULL,                       \
   NULL,                       \
   NULL,                       \
   ROUNDEL_AVERAGE,            \
   1.0,                        \
   1.0,                        \
   0,                          \
   NULL,                       \
   0,                          \
   NULL,                       \
   NULL,                       \
   NULL,                       \
   ROUNDEL_CPU,                \
   0,                          \
   NULL,                       \
   NULL,                       \
   NULL,                       \
   0,                          \
   NULL,                       \
   0,                          \
   NULL}

/* Never reused within a process. */
typedef uint64_t roundel_handle;

/* Runs an operation to its end, a little faster than `roundel_submit` and `roundel_wait` would. */
ROUNDEL_API roundel_status roundel_run(const roundel_request* request, double timeout);

/* Starts an operation. Pass the handle to `roundel_wait` or `roundel_release` once; or pass null
 * for it, and rely on `on_done`. */
ROUNDEL_API roundel_status roundel_submit(const roundel_request* request, roundel_handle* handle);

/* Waits until the operation is done, releases the handle, and returns the operation's status.
 *
 * At the timeout the operation fails on all members, unless they have all submitted it by then.
 * If a stopped rank prevents even that, the job is aborted about two seconds later. */
ROUNDEL_API roundel_status roundel_wait(roundel_handle handle, double timeout);

/* Like `roundel_wait`, but for CUDA tensors it returns once the operation is queued on the GPU.
 * Both `stream` and the request's stream then wait for it, so later work on them may use or free
 * the tensors. The name is free again, unless the request has `on_done`.
 *
 * If the operation fails after this has returned, its outputs hold no meaningful values, and every
 * later operation fails. So a barrier that succeeds proves that all earlier operations did. */
ROUNDEL_API roundel_status roundel_wait_on_stream(roundel_handle handle, void* stream,
                                                  double timeout);

/* Sets `done` to whether `roundel_wait` would return at once. */
ROUNDEL_API roundel_status roundel_poll(roundel_handle handle, int* done);

/* For a rank that has run out of work: blocks until all members of the set have called it, and lets
 * their operations on that set go ahead without this rank meanwhile. Joining the global set does so
 * for every set. If `last` is not null, it gets the rank that joined last.
 *
 * A joined rank adds nothing to a reduction, but an Average still divides by N. It contributes no
 * rows to an allgather or alltoall, and data for it is dropped. It cannot be the root of a
 * broadcast, and a send or receive still waits for it. */
ROUNDEL_API roundel_status roundel_join(int32_t process_set, double timeout, int32_t* last);

/* Gives up the handle. The operation goes on. */
ROUNDEL_API roundel_status roundel_release(roundel_handle handle);

/* Returns the error that a collective would now fail with, such as that of a lost rank. It is cheap
 * and does not communicate. A program that only replays CUDA graphs calls it before each replay. */
ROUNDEL_API roundel_status roundel_check(void);

/* For a binding that gets only a stream from its framework, and does not link against CUDA: stores
 * the ordinal of the stream's GPU. The stream must not be null. It does not need `roundel_init`. */
ROUNDEL_API roundel_status roundel_stream_device(void* stream, int32_t* device_index);

/* For such a binding: copies bytes from the host to this rank's GPU, or back, after the work that
 * is on `stream`. It waits for the copy, and so for that work. */
ROUNDEL_API roundel_status roundel_stream_copy(void* to, const void* from, size_t bytes,
                                               int32_t device_index, void* stream);

/* ---------------------------------------------------------------------------------------------
 * Plans
 *
 * A plan is an allreduce, broadcast, reducescatter, reduce or allgather of equal parts that the
 * members agree on once, and then launch any number of times. All members of a process set must
 * launch its plans in the same order, and none may be waiting in a join. An abort, a shutdown and
 * the removal of the set end a plan.
 */

typedef struct roundel_plan roundel_plan;

/* Blocks until all members have created the plan, and compares their requests as for any operation.
 * It reads only the dtypes and shapes of `inputs`, and ignores `outputs` and `stream`. */
ROUNDEL_API roundel_status roundel_plan_create(const roundel_request* request, double timeout,
                                               roundel_plan** plan);

/* Runs the plan on tensors of its dtypes and shapes. Null `outputs` means in place.
 *
 * On the CPU, this returns when the operation is done.
 *
 * On CUDA, it enqueues the operation on `stream`, which may be capturing a graph. It waits for no
 * other rank and allocates no GPU memory. Ranks that launch different plans, or stop launching, are
 * found afterwards: the job is aborted with an error that names them, and the outputs since then
 * hold no meaningful values. A barrier from `roundel_run` that succeeds proves that the launches
 * before it did. Wait for a graph's replays before that barrier, and destroy the graph before a
 * reset or shutdown. */
ROUNDEL_API roundel_status roundel_plan_launch(const roundel_plan* plan,
                                               const roundel_tensor* inputs,
                                               const roundel_tensor* outputs, void* stream);

/* Frees the plan on this rank. Its launches and graphs go on. Does nothing if `plan` is null. */
ROUNDEL_API void roundel_plan_destroy(roundel_plan* plan);

/* ---------------------------------------------------------------------------------------------
 * Gradients
 *
 * A reducer reduces gradients while backward is still producing them. It puts them into
 * buckets in the order in which they arrive, and launches CUDA buckets as plans once the steps
 * repeat. Ranks may differ in which gradients they have. Each step is one or more rounds:
 *
 *   1. `roundel_reducer_ready` for each gradient that this rank has.
 *   2. `roundel_reducer_agree`, which lists the gradients that only other ranks have.
 *   3. `roundel_reducer_ready` for each of those, with zeros.
 *   4. `roundel_reducer_finish`.
 *
 * If one of these fails, the round is abandoned, and its tensors are no longer in use. On a GPU,
 * that holds for later work on the streams that they came with.
 */

typedef struct roundel_reducer roundel_reducer;

/* Does not communicate. Reducers match across ranks by process set and `name`. A reducer stays
 * usable after a reset, and after a shutdown and an init. */
ROUNDEL_API roundel_status roundel_reducer_create(const char* name, int32_t process_set,
                                                  roundel_reducer** reducer);
/* Abandons the current round, if there is one, and moves the reducer to this process set. */
ROUNDEL_API roundel_status roundel_reducer_reset(roundel_reducer* reducer, int32_t process_set);
/* Does nothing if `reducer` is null. */
ROUNDEL_API void roundel_reducer_destroy(roundel_reducer* reducer);

enum { ROUNDEL_NO_COMPRESSION = -1 };

typedef struct roundel_parameter {
  size_t struct_size;
  /* Parameters match across ranks by name. */
  const char* name;
  roundel_op op;
  double prescale;
  double postscale;
  /* Parameters share a bucket only if this is equal. */
  int64_t group;
  /* ROUNDEL_FLOAT16 or ROUNDEL_BFLOAT16 sends a floating-point gradient as that dtype. The reducer
   * casts it in host memory. On a GPU, the caller must have cast it. */
  roundel_dtype compression;
} roundel_parameter;

#define ROUNDEL_PARAMETER_INIT \
  {sizeof(roundel_parameter), NULL, ROUNDEL_AVERAGE, 1.0, 1.0, 0, ROUNDEL_NO_COMPRESSION}

/* These two do not communicate, and ranks may call them at different times. */
ROUNDEL_API roundel_status roundel_reducer_add(roundel_reducer* reducer,
                                               const roundel_parameter* parameter, size_t* index);
ROUNDEL_API roundel_status roundel_reducer_remove(roundel_reducer* reducer, size_t index);

/* Stores the id of the parameter's bucket, or 0 if it has none yet, and its position in it. A GPU
 * reduces a bucket in place if its dense gradients follow each other in one allocation, in this
 * order, and all but the last are a multiple of 16 bytes long. */
ROUNDEL_API roundel_status roundel_reducer_locate(roundel_reducer* reducer, size_t index,
                                                  uint64_t* bucket, size_t* position);

/* Which gradient is meant, and how it is sent. If ranks differ in how, the minimum counts. */
typedef struct roundel_gradient {
  /* From `roundel_reducer_add`. */
  size_t index;
  /* If not 0, the gradient is sparse. The reducer only agrees on it, and the caller reduces it. */
  int32_t sparse_dimensions;
  /* 1 if the tensor is only what was added to a gradient that had been reduced already. */
  int32_t is_increment;
  /* Gets the result of a dense gradient. Null means in place. */
  const roundel_tensor* output;
  /* If not null, the finite check calls the gradient this. Ranks may give different labels. */
  const char* label;
} roundel_gradient;

/* Hands over a gradient, whose tensor is in use until the round ends. If the gradient is sparse,
 * `tensor` is null, or has its values for the finite check. `device`, `device_index` and `stream`
 * are as in a request. */
ROUNDEL_API roundel_status roundel_reducer_ready(roundel_reducer* reducer,
                                                 roundel_gradient gradient,
                                                 const roundel_tensor* tensor,
                                                 roundel_device device, int32_t device_index,
                                                 void* stream);

/* Its pointers are valid until the round ends. */
typedef struct roundel_agreement {
  size_t struct_size;
  /* For each flag, the lowest and the highest value that any member gave. */
  const int64_t* lowest;
  const int64_t* highest;
  /* The gradients that some member has, and for which this rank has given no tensor. */
  const roundel_gradient* wanted;
  size_t wanted_count;
} roundel_agreement;

#define ROUNDEL_AGREEMENT_INIT {sizeof(roundel_agreement), NULL, NULL, NULL, 0}

/* Blocks until all members have called it, but does not wait for a GPU. It also compares `flags`,
 * of which all members must give the same number, at no extra cost. */
ROUNDEL_API roundel_status roundel_reducer_agree(roundel_reducer* reducer, const int64_t* flags,
                                                 size_t flag_count, double timeout,
                                                 roundel_agreement* agreement);

/* Waits for the round's reductions, and ends it. For CUDA gradients it returns once they are
 * queued, and makes `stream` and the streams from `roundel_reducer_ready` wait for them. */
ROUNDEL_API roundel_status roundel_reducer_finish(roundel_reducer* reducer, void* stream,
                                                  double timeout);

/* Ends a round without results, as when its flags differ. All members must call it, after
 * `roundel_reducer_agree`. The next round then works. */
ROUNDEL_API roundel_status roundel_reducer_cancel(roundel_reducer* reducer, double timeout);

/* Ends the optimizer's step with this number, and does not communicate. If a reduced gradient was
 * not finite, it fails with ROUNDEL_NOT_FINITE or stores a message in `warning`, as
 * ROUNDEL_FINITE_CHECK says. Otherwise, and if a loss scaler will skip such a step, it stores null.
 * The message is valid until the next call. A GPU's gradients are reported some steps late. */
ROUNDEL_API roundel_status roundel_reducer_end_step(roundel_reducer* reducer, int64_t step,
                                                    int is_loss_scaled, const char** warning);

/* For a framework that compiles its collectives into a graph: splits tensors of these sizes in
 * bytes into consecutive buckets as a reducer would, and stores each one's bucket in `buckets`. */
ROUNDEL_API roundel_status roundel_assign_buckets(size_t count, const size_t* bytes,
                                                  roundel_device device, size_t* buckets);

/* ---------------------------------------------------------------------------------------------
 * Guards
 *
 * At each step of an optimizer, a guard checks that the members still have the same parameters
 * and learning rates.
 */

typedef struct roundel_guard roundel_guard;

/* A guard compares one part of the parameters at each step, and all of them in this many steps. */
enum { ROUNDEL_GUARD_PERIOD = 67 };

/* These do not communicate. A guard stays usable after a reset, and after a shutdown and an init.
 */
ROUNDEL_API roundel_status roundel_guard_create(roundel_guard** guard);
ROUNDEL_API void roundel_guard_destroy(roundel_guard* guard);
/* Stores the number of checks so far, including those that this rank missed in a join. */
ROUNDEL_API roundel_status roundel_guard_steps(roundel_guard* guard, int64_t* steps);

/* This rank's copy of a parameter. Members match parameters by position. */
typedef struct roundel_replica {
  const char* name;
  const roundel_tensor* tensor;
  roundel_device device;
  int32_t device_index;
  /* Nonzero if the caller has itself cut a part out of the parameter, by `roundel_guard_steps`. */
  int32_t is_part;
  /* The stream on which a parameter on a GPU is up to date. It must be the same for all. */
  void* stream;
} roundel_replica;

typedef struct roundel_step {
  size_t struct_size;
  /* The name of the guard's operations. */
  const char* name;
  int32_t process_set;
  /* Nonzero if the parameters are those before the update. They are then not compared at the first
   * step, because many programs broadcast them only after it. */
  int32_t is_before_update;
  const roundel_replica* parameters;
  size_t parameter_count;
  const double* learning_rates;
  size_t learning_rate_count;
  /* Most checks read only a few parameters. If `parameters` is null, the guard gets those from
   * `describe`, on the calling thread. Its result must be valid until its next call, and null
   * fails the check. `parameter_bytes` has the size of each parameter, or 0 for a part. Outdated
   * sizes only divide the work less evenly, but all members should give the same. */
  const roundel_replica* (*describe)(void* context, size_t index);
  void* context;
  const size_t* parameter_bytes;
} roundel_step;

#define ROUNDEL_STEP_INIT \
  {sizeof(roundel_step), NULL, ROUNDEL_GLOBAL_PROCESS_SET, 0, NULL, 0, NULL, 0, NULL, NULL, NULL}

/* Blocks until all members have called it, but does not wait for a GPU, whose parameters are
 * compared some steps late. If it finds something, it stores a message in `warning`, or fails with
 * ROUNDEL_MISMATCH, as ROUNDEL_REPLICA_CHECK says. Otherwise it stores null. The message is valid
 * until the next call. */
ROUNDEL_API roundel_status roundel_guard_check(roundel_guard* guard, const roundel_step* step,
                                               double timeout, const char** warning);

/* ---------------------------------------------------------------------------------------------
 * The store
 *
 * Keys and values that all ranks share, for as long as rank 0 is in the job. No call is collective,
 * each is atomic, and a change is visible to all once its call returns. An abort does not affect
 * it.
 */

typedef int32_t roundel_value_kind;
enum {
  ROUNDEL_VALUE_INTEGER = 0, /* An int64 tensor with no dimensions. */
  ROUNDEL_VALUE_BYTES = 1,   /* A uint8 tensor with one dimension. */
  ROUNDEL_VALUE_TEXT = 2,    /* The same, holding UTF-8. */
  ROUNDEL_VALUE_ARRAY = 3    /* Any tensor. */
};

typedef struct roundel_value {
  roundel_value_kind kind;
  roundel_tensor tensor;
} roundel_value;

ROUNDEL_API roundel_status roundel_store_set(const char* key, const roundel_value* value);

/* Waits until the key has a value, and returns a dense copy for `roundel_value_free`. */
ROUNDEL_API roundel_status roundel_store_get(const char* key, double timeout,
                                             roundel_value** value);

/* `existed` may be null. */
ROUNDEL_API roundel_status roundel_store_delete(const char* key, int* existed);

/* Adds an integer to an integer, or an array to one of the same dtype and shape. A missing key
 * counts as zero. `sum` may be null; if not, it gets the new value, for `roundel_value_free`. */
ROUNDEL_API roundel_status roundel_store_add(const char* key, const roundel_value* delta,
                                             roundel_value** sum);

/* Writes `value` if the key holds exactly `expected`, or is missing and `expected` is null. */
ROUNDEL_API roundel_status roundel_store_compare_set(const char* key, const roundel_value* expected,
                                                     const roundel_value* value, int* wrote);

/* Does nothing if `value` is null. */
ROUNDEL_API void roundel_value_free(roundel_value* value);

#ifdef __cplusplus
}
#endif

#endif
