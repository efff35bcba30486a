"""One rank of the comparison for PyTorch, which calls every public function.

It only knows Horovod's names, and also runs on Horovod's Python 3.9.
"""

import functools
import time
import warnings

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.mpi_ops import is_homogeneous

from recording import Recorder

KNOWN_ERRORS = (
    HorovodInternalError,
    NotImplementedError,
    ValueError,
    TypeError,
    IndexError,
    AssertionError,
)
DTYPES = (torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
OPS = {name: getattr(hvd, name) for name in ("Average", "Sum", "Min", "Max", "Product")}


def describe_tensor(value):
    if not isinstance(value, torch.Tensor):
        return None
    kind = [str(value.dtype), str(value.layout), list(value.shape), value.requires_grad]
    return {"tensor": kind, "values": value.detach().to_dense().double().flatten().tolist()}


record = Recorder(KNOWN_ERRORS, describe_tensor)


def data(*shape, dtype=torch.float32, seed=0):
    """The same in every version of PyTorch, and exact in every dtype."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * (3 + seed) + 5 * hvd.rank()) % 11 - 4).to(dtype).view(shape)


def finished(start, *arguments, **keywords):
    handle = start(*arguments, **keywords)
    return isinstance(handle, int), hvd.synchronize(handle), hvd.synchronize(handle)


def with_gradients(function, inputs, *arguments, **keywords):
    tensors = [
        each.clone().requires_grad_() for each in (inputs if isinstance(inputs, list) else [inputs])
    ]
    result = function(tensors if isinstance(inputs, list) else tensors[0], *arguments, **keywords)
    outputs = result if isinstance(result, (list, tuple)) else [result]
    sum(
        (out * data(*out.shape, seed=1)).sum() for out in outputs if out.is_floating_point()
    ).backward()
    return [each.grad for each in tensors]


def all_forms(name, label, make, *arguments, **keywords):
    for grouped in ("", "grouped_"):
        for suffix in ("", "_", "_async", "_async_"):
            function = getattr(hvd, grouped + name + suffix, None)
            given = [make(), make() + 1] if grouped else make()
            call = functools.partial(finished, function) if "async" in suffix else function
            record(
                f"{grouped}{name}{suffix} {label}",
                call if function else str,
                *([given, *arguments] if function else []),
                **(keywords if function else {}),
            )
            if function and not suffix and make().dtype == torch.float32:
                record(
                    f"gradient of {grouped}{name} {label}",
                    with_gradients,
                    function,
                    given,
                    *arguments,
                    **keywords,
                )


def the_job():
    for name in (
        "rank",
        "size",
        "local_rank",
        "local_size",
        "cross_rank",
        "cross_size",
        "is_initialized",
    ):
        record(name, getattr(hvd, name))
    for name in ("mpi", "gloo", "nccl", "ddl", "ccl", "cuda", "rocm"):
        record(f"{name}_built", getattr(hvd, f"{name}_built"))
    for function in (
        hvd.mpi_enabled,
        hvd.gloo_enabled,
        hvd.mpi_threads_supported,
        is_homogeneous,
        hvd.barrier,
    ):
        record(function.__name__, function)
    record("ops", lambda: [*OPS.values(), hvd.Adasum])
    record("poll of an unknown handle", hvd.poll, 10**6)
    for name in ("start_timeline", "stop_timeline", "elastic"):
        record(f"has {name}", hasattr, hvd, name)


def collectives(members, where):
    size, root = members.size(), members.ranks[-1]
    on = {"process_set": members}
    for dtype in DTYPES:
        make, label = functools.partial(data, 5, 2, dtype=dtype), f"{dtype} {where}"
        for name, op in OPS.items():
            all_forms("allreduce", f"{name} {label}", make, op=op, **on)
        for name in ("Average", "Sum"):
            scales = {"prescale_factor": 0.5, "postscale_factor": 4.0}
            all_forms("allreduce", f"scaled {name} {label}", make, op=OPS[name], **scales, **on)
            all_forms("reducescatter", f"{name} {label}", make, op=OPS[name], **on)
            all_forms("reducescatter", f"scaled {name} {label}", make, op=OPS[name], **scales, **on)
    for dtype in (*DTYPES, torch.uint8, torch.int8, torch.int16):
        make, label = functools.partial(data, 2 * size, 3, dtype=dtype), f"{dtype} {where}"
        all_forms("allgather", label, functools.partial(data, hvd.rank() + 1, 2, dtype=dtype), **on)
        all_forms("broadcast", label, make, root, **on)
        all_forms("alltoall", label, make, **on)
        all_forms("alltoall", f"with splits {label}", make, [size + 1] + [1] * (size - 1), **on)
    record(f"fp16 {where}", hvd.allreduce, data(4) / 3, compression=hvd.Compression.fp16, **on)
    record(f"average=False {where}", hvd.allreduce, data(4), False, **on)
    record(f"object {where}", hvd.broadcast_object, {"from": hvd.rank()}, root, **on)
    sparse = data(4, 2).relu().to_sparse(1)
    for name in ("Average", "Sum"):
        record(
            f"sparse {name} {where}",
            lambda op: hvd.sparse_allreduce_async(sparse, "s", op, **on)(),
            OPS[name],
        )


def process_sets():
    record(
        "global set",
        lambda: [str(hvd.global_process_set), hvd.remove_process_set(hvd.global_process_set)],
    )
    members = hvd.ProcessSet([hvd.size() - 1, 0] if hvd.size() > 2 else [1])
    record("unregistered set", lambda: [members.size(), members.rank(), members.process_set_id])
    record("use of an unregistered set", hvd.allreduce, data(1), process_set=members)
    record("add", lambda: str(hvd.add_process_set(members)))
    record("add again", hvd.add_process_set, members.ranks)
    for name in ("size", "rank", "included"):
        record(f"set's {name}", getattr(members, name))
    if members.included():
        collectives(members, "in a set")
        record(
            "root outside the set",
            hvd.broadcast,
            data(1),
            1 if hvd.size() > 2 else 0,
            process_set=members,
        )
    else:
        record("caller outside the set", hvd.allreduce, data(1), process_set=members)
    hvd.barrier()
    record("remove", lambda: [hvd.remove_process_set(members), hvd.remove_process_set(members)])


def misuse():
    rank = hvd.rank()
    record("shapes differ", hvd.allreduce, data(rank + 1), name="a")
    record("dtypes differ", hvd.allreduce, data(1, dtype=DTYPES[rank]), name="b")
    record("roots differ", hvd.broadcast, data(1), rank, name="c")
    record("rows differ", hvd.allgather, data(1, rank + 1), name="d")
    record("average and op", hvd.allreduce, data(1), average=True, op=hvd.Sum)
    record("indivisible alltoall", hvd.alltoall, data(hvd.size() + 1), name="e")
    record("too many splits", hvd.alltoall, data(9), [1] * 9, name="f")
    record("scalar reducescatter", hvd.reducescatter, data(), name="g")
    record("scalar allgather", hvd.allgather, data(), name="h")
    record("reducescatter Max", hvd.reducescatter, data(4), op=hvd.Max, name="i")
    record("strided", hvd.allreduce, data(4, 2)[:, 0], name="j")
    record("bfloat16", hvd.allreduce, data(4, dtype=torch.bfloat16), name="k")
    record("parameters from a generator", hvd.broadcast_parameters, iter([data(1)]), 0)
    record("SyncBatchNorm on the CPU", hvd.SyncBatchNorm(2), data(3, 2))
    record("SyncBatchNorm of a vector", hvd.SyncBatchNorm(2), data(2))


def model():
    layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    for seed, param in enumerate(layers.parameters()):
        param.data = data(*param.shape, seed=seed) / 8
    hvd.broadcast_parameters(layers.state_dict(), hvd.size() - 1)
    return layers


def train(kind=torch.optim.SGD, passes=1, clips=False, **options):
    layers = model()
    optimizer = kind(layers.parameters(), lr=0.01 * (1 + hvd.rank()), weight_decay=0)
    if kind is torch.optim.SGD:
        optimizer.param_groups[0]["momentum"] = 0.9
    hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer = hvd.DistributedOptimizer(
        optimizer, layers.named_parameters(), backward_passes_per_step=passes, **options
    )
    for step in range(4):
        optimizer.zero_grad()
        for part in range(passes):
            layers(data(5, 3, seed=step + part) / 4).square().mean().backward()
        if clips:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(layers.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
    return type(optimizer).__name__, isinstance(optimizer, kind), dict(layers.state_dict())


def training():
    record("SGD", train)
    record("RMSprop", train, torch.optim.RMSprop)
    record("Adam", train, torch.optim.Adam)
    record("accumulation", train, passes=3)
    record("clipping", train, clips=True)
    record("Sum", train, op=hvd.Sum)
    record(f"Adasum training on {hvd.size()} ranks", train, op=hvd.Adasum)
    record("predivide", train, gradient_predivide_factor=2.0)
    record("groups", train, groups=2)
    record("fp16 compression", train, compression=hvd.Compression.fp16)
    for label, options in {
        "no passes": {"passes": 0},
        "no groups": {"groups": -1},
        "predivide a Sum": {"op": hvd.Sum, "gradient_predivide_factor": 2.0},
    }.items():
        record(label, train, **options)
    for dtype in (torch.float32, torch.float64):
        record(
            f"Adasum of {dtype} on {hvd.size()} ranks",
            hvd.allreduce,
            data(999, dtype=dtype),
            op=hvd.Adasum,
        )
    record("objects", hvd.allgather_object, {"from": [hvd.rank()]})


def joining():
    """Last, since Horovod's unnamed operations no longer pair after it."""
    if hvd.rank() > 0:
        for name in ("Sum", "Average", "Product"):
            record(f"{name} after a join", hvd.allreduce, data(3), op=OPS[name], name=name)
        record("allgather after a join", hvd.allgather, data(3), name="gathered")
        record("broadcast after a join", hvd.broadcast, data(3), 1, name="sent")
        time.sleep(0.3 * hvd.rank())
    record("join", hvd.join)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    record("rank before init", hvd.rank)
    record("allreduce before init", hvd.allreduce, torch.ones(1))
    hvd.init(process_sets="dynamic")
    the_job()
    collectives(hvd.global_process_set, "on all")
    misuse()
    training()
    process_sets()
    joining()
    rank = hvd.rank()
    record("shutdown", lambda: [hvd.shutdown(), hvd.is_initialized()])
    record.save(rank)


if __name__ == "__main__":
    main()
