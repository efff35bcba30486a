"""Seeded sequences of torch.distributed's calls, which must end alike on Roundel and on Gloo.

A group's tensors are views of a few buffers, and differ from rank to rank. So the calls share
memory in every way, and Roundel's asynchronous ones are right only if they keep their order.
Gloo gets dense copies and blocks. Where an old Gloo lacks a call, it runs the ones that define it.
"""

import collections
import inspect
import random
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from roundel._compat import zip_strict

CALLS_IN_A_SEQUENCE = 24
BUFFER_SIZE = 256
DTYPES = [torch.float64, torch.float32, torch.int64, torch.int32, torch.uint8]
FLOAT_OPS = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX]
INTEGER_OPS = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
INTEGER_OPS += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
NEW_GROUP_KEYWORDS = inspect.signature(dist.new_group).parameters
OLD_NAMES = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}
_latest_groups = collections.deque(maxlen=12)
"""In PyTorch 2.1, freeing a Gloo group deadlocks if its thread is still freeing a tensor."""


class Group:
    def __init__(self, ranks, backend, options, seed):
        self.ranks, self.size = ranks, len(ranks)
        self.handle = dist.new_group(ranks, backend=backend, **options)
        self.me = ranks.index(dist.get_rank()) if dist.get_rank() in ranks else None
        self.found = []
        _latest_groups.append(self)
        self.own_choices = random.Random(f"{seed} {dist.get_rank()}")
        generator = torch.Generator().manual_seed(self.own_choices.getrandbits(32))
        self.buffers = {
            dtype: torch.randint(1, 100, [BUFFER_SIZE], generator=generator).to(dtype)
            for dtype in DTYPES
        }

    def views(self, dtype, shapes, dense=False):
        """They overlap other calls' views, but not each other."""
        choose, views = self.own_choices, []
        start = choose.randrange(12)
        for shape in shapes:
            step = 1 if dense else choose.choice([1, 1, 2])
            end = start + step * torch.Size(shape).numel()
            view = self.buffers[dtype][start:end:step]
            is_transposed = len(shape) == 2 and not dense and choose.random() < 0.3
            views.append(view.view(shape[::-1]).t() if is_transposed else view.view(shape))
            start = end + choose.randrange(3)
        return views

    def view(self, dtype, shape, dense=False):
        return self.views(dtype, [shape], dense)[0]


class OnRoundel:
    """Makes each call as a program would."""

    def __init__(self, group, call):
        self.options = {"group": group.handle, "async_op": call.is_async}
        self.group = group

    def __getattr__(self, name):
        function = getattr(dist, name, None) or getattr(dist, OLD_NAMES[name])
        return lambda *arguments: function(*arguments, **self.options)

    def send(self, tensor, peer, tag):
        return dist.isend(tensor, peer, self.group.handle, tag)


class OnGloo:
    """Gives the result that each call is defined to have."""

    def __init__(self, group, call):
        self.group, self.handle = group, group.handle

    def all_reduce(self, tensor, op):
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, ReduceOp.SUM if op == ReduceOp.AVG else op, self.handle)
        tensor.copy_(total / self.group.size if op == ReduceOp.AVG else total)

    def all_reduce_coalesced(self, tensors, op):
        for each in tensors:
            self.all_reduce(each, op)

    def reduce(self, tensor, root, op):
        self.all_reduce(tensor if root == dist.get_rank() else tensor.clone(), op)

    def broadcast(self, tensor, root):
        dist.broadcast(copy := tensor.contiguous(), root, self.handle)
        tensor.copy_(copy)

    def all_gather(self, outputs, tensor):
        own = tensor.clone()
        if any(each.shape != tensor.shape for each in outputs):
            for output, root in zip_strict(outputs, self.group.ranks):
                self.broadcast(output.copy_(own) if root == dist.get_rank() else output, root)
        else:
            dist.all_gather(parts := _dense(outputs), _dense([own])[0], self.handle)
            _copy(outputs, parts)

    def all_gather_single(self, output, tensor):
        self.all_gather(parts := _dense([tensor] * self.group.size), tensor)
        output.copy_(torch.stack(parts).view(output.shape))

    def gather(self, tensor, outputs, root):
        dist.gather(_dense([tensor])[0], parts := outputs and _dense(outputs), root, self.handle)
        _copy(outputs or [], parts or [])

    def scatter(self, output, inputs, root):
        dist.scatter(part := _dense([output])[0], inputs and _dense(inputs), root, self.handle)
        output.copy_(part)

    def reduce_scatter(self, output, inputs, op):
        self.all_reduce_coalesced(parts := _dense(inputs), op)
        output.copy_(parts[self.group.me].view(output.shape))

    def reduce_scatter_single(self, output, tensor, op):
        self.reduce_scatter(output, tensor.flatten().tensor_split(self.group.size), op)

    def all_to_all(self, outputs, inputs):
        flat = torch.cat([each.flatten() for each in outputs])
        splits = [[each.numel() for each in side] for side in (outputs, inputs)]
        self.all_to_all_single(flat, torch.cat([each.flatten() for each in inputs]), *splits)
        _copy(outputs, flat.split(splits[0]))

    def all_to_all_single(self, output, tensor, *splits):
        dist.all_to_all_single(*(pair := _dense([output, tensor])), *splits, group=self.handle)
        output.copy_(pair[0])

    def barrier(self):
        dist.barrier(self.handle)

    def send(self, tensor, peer, tag):
        dist.send(tensor, peer, self.handle, tag)


def _dense(tensors):
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def _copy(targets, sources):
    for target, source in zip_strict(targets, sources):
        target.copy_(source.view(target.shape))


def all_reduce(on, group, call):
    return on.all_reduce(group.view(call.dtype, call.shape), call.op)


def all_reduce_coalesced(on, group, call):
    return on.all_reduce_coalesced(group.views(call.dtype, [call.shape, [3]]), call.op)


def sparse_all_reduce(on, group, call):
    dense = group.own_choices.choices([0.0, 0.0, 1.0, 2.0], k=6)
    tensor = torch.tensor(dense).view(3, 2).to_sparse(1 + call.root_index % 2)
    dist.all_reduce(tensor, group=group.handle)
    group.found.append(tensor.to_dense())


def reduce(on, group, call):
    return on.reduce(group.view(call.dtype, call.shape), call.root, call.op)


def broadcast(on, group, call):
    return on.broadcast(group.view(call.dtype, call.shape), call.root)


def all_gather(on, group, call):
    tensor = group.view(call.dtype, call.shapes[group.me])
    return on.all_gather(group.views(call.dtype, call.shapes), tensor)


def all_gather_into_one(on, group, call):
    output = group.view(call.dtype, [group.size * call.rows, 2])
    is_in_place = group.own_choices.random() < 0.3
    own = output[group.me * call.rows :][: call.rows]
    return on.all_gather_single(output, own if is_in_place else group.view(call.dtype, own.shape))


def gather(on, group, call):
    is_root = call.root == dist.get_rank()
    outputs = group.views(call.dtype, [call.shape] * group.size) if is_root else None
    return on.gather(group.view(call.dtype, call.shape), outputs, call.root)


def scatter(on, group, call):
    is_root = call.root == dist.get_rank()
    inputs = group.views(call.dtype, [call.shape] * group.size) if is_root else None
    return on.scatter(group.view(call.dtype, call.shape), inputs, call.root)


def reduce_scatter(on, group, call):
    output = group.view(call.dtype, call.shapes[group.me])
    return on.reduce_scatter(output, group.views(call.dtype, call.shapes), call.op)


def reduce_scatter_from_one(on, group, call):
    tensor = group.view(call.dtype, [group.size * call.rows, 2])
    own = tensor[group.me * call.rows :][: call.rows]
    output = own if group.own_choices.random() < 0.3 else group.view(call.dtype, own.shape)
    return on.reduce_scatter_single(output, tensor, call.op)


def all_to_all(on, group, call):
    inputs = group.views(call.dtype, [[rows, 2] for rows in call.counts[group.me]])
    outputs = group.views(call.dtype, [[sent[group.me], 2] for sent in call.counts])
    return on.all_to_all(outputs, inputs)


def all_to_all_in_one(on, group, call):
    splits = [sent[group.me] for sent in call.counts], call.counts[group.me]
    shapes = [[sum(each), 2] for each in splits]
    if call.is_even:
        splits, shapes = (), [[group.size * call.rows]] * 2
    return on.all_to_all_single(*(group.view(call.dtype, shape) for shape in shapes), *splits)


def barrier(on, group, call):
    return on.barrier()


def send_and_recv(on, group, call):
    sender, receiver = call.root, group.ranks[(call.root_index + 1) % group.size]
    tensor = group.view(call.dtype, [call.rows + 1], dense=True)
    if sender != receiver == dist.get_rank():
        source = dist.recv(tensor, None if call.is_even else sender, group.handle, call.number)
        group.found.append(torch.tensor(source))
    return on.send(tensor, receiver, call.number) if receiver != sender == dist.get_rank() else None


KINDS = [all_reduce, all_reduce, all_reduce_coalesced, sparse_all_reduce, reduce, broadcast]
KINDS += [all_gather, all_gather_into_one, gather, scatter, reduce_scatter, reduce_scatter_from_one]
KINDS += [all_to_all, all_to_all_in_one, barrier, send_and_recv]


def random_group(choose, backend, seed):
    ranks = choose.sample(range(dist.get_world_size()), choose.randint(1, dist.get_world_size()))
    keeps_order = choose.random() < 0.5 and "sort_ranks" in NEW_GROUP_KEYWORDS
    options = {"sort_ranks": False} if keeps_order else {}
    return Group(ranks if keeps_order else sorted(ranks), backend, options, seed)


def random_call(choose, group, number, previous):
    def random_shape():
        return [choose.randint(0, 4) for _ in range(choose.randint(1, 2))]

    # Runs of like calls are what the runtime fuses.
    if previous and previous.group is group and choose.random() < 0.4:
        return SimpleNamespace(**vars(previous) | {"number": number})
    dtype, shape, is_even = choose.choice(DTYPES), random_shape(), choose.random() < 0.6
    root_index = choose.randrange(group.size)
    return SimpleNamespace(
        kind=choose.choice(KINDS),
        group=group,
        number=number,
        is_async=choose.random() < 0.75,
        dtype=dtype,
        op=choose.choice(FLOAT_OPS if dtype.is_floating_point else INTEGER_OPS),
        root_index=root_index,
        root=group.ranks[root_index],
        is_even=is_even,
        rows=choose.randint(0, 3),
        shape=shape,
        shapes=[shape if is_even else random_shape() for _ in group.ranks],
        counts=[[choose.randint(0, 3) for _ in group.ranks] for _ in group.ranks],
    )


def run_sequence(seed, backend):
    """Returns all that the calls have left in this rank's tensors."""
    choose = random.Random(seed)
    groups = [random_group(choose, backend, seed) for _ in range(choose.randint(1, 3))]
    works, call = [], None
    for number in range(CALLS_IN_A_SEQUENCE):
        group = call.group if call and choose.random() < 0.6 else choose.choice(groups)
        call = random_call(choose, group, number, call)
        if group.me is not None:
            on = (OnGloo if backend == "gloo" else OnRoundel)(group, call)
            works.append(call.kind(on, group, call))
    for work in filter(None, works):
        work.wait()
    dist.barrier()  # Gloo fails a call whose peer has closed its group.
    for group in groups:
        if group.me is not None:
            dist.destroy_process_group(group.handle)
    return [[*group.buffers.values(), *group.found] for group in groups]


def compare_with_gloo(seeds):
    for seed in seeds:
        expected = run_sequence(seed, "gloo")
        torch.testing.assert_close(
            run_sequence(seed, "roundel"), expected, msg=lambda text, s=seed: f"seed {s}: {text}"
        )
