"""The collectives inside `torch.compile(fullgraph=True)`, which raises at any graph break."""

import pytest
import torch

import roundel.torch as hvd
from jobs import raised

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="a gather breaks its graphs")


def every_collective(x):
    summed = hvd.allreduce(x * 2, op=hvd.Sum, name="sum", prescale_factor=0.5)
    pair = hvd.grouped_allreduce([x.sin(), x.long()], compression=hvd.Compression.fp16)
    swapped, received = hvd.alltoall(x.cos(), [1, 3])
    return (
        summed,
        *pair,
        hvd.broadcast(x.exp(), 1),
        hvd.reducescatter(x * 3),
        hvd.allgather(x[:2] + 1) * 2,
        hvd.alltoall(x[:4]),
        swapped,
        received,
    )


def results_and_gradient(function, rows, *arguments):
    torch.manual_seed(hvd.rank())
    x = torch.randn(rows, 3, requires_grad=True)
    results = function(x, *arguments)
    loss = sum((each * torch.randn(each.shape)).sum() for each in results if each.requires_grad)
    return results, torch.autograd.grad(loss, x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.long_except("aot_eager")
def test_results_and_gradients_equal_those_without_compiling(shared_job, backend):
    def use():
        torch.compiler.reset()
        compiled = torch.compile(every_collective, fullgraph=True, backend=backend)
        for rows in (5, 7):  # The second size makes the shapes dynamic.
            torch.testing.assert_close(
                results_and_gradient(compiled, rows),
                results_and_gradient(every_collective, rows),
                rtol=1e-3,
                atol=1e-3,
            )

    shared_job(use)


@pytest.mark.long
def test_a_process_set_and_rows_that_differ_by_rank(shared_job):
    def gather_and_scatter(x, members):
        rows = hvd.allgather(x, process_set=members)
        return rows, hvd.reducescatter(x.new_ones(3, 2) * x.sum(), process_set=members)

    def use():
        members = hvd.add_process_set([0, 2])
        if members.included():
            compiled = torch.compile(gather_and_scatter, fullgraph=True, backend="aot_eager")
            torch.testing.assert_close(
                results_and_gradient(compiled, 2 + hvd.rank(), members),
                results_and_gradient(gather_and_scatter, 2 + hvd.rank(), members),
            )
        hvd.remove_process_set(members)

    shared_job(use, size=3)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.long_except("aot_eager")
def test_unnamed_calls_keep_their_order_and_unused_ones_still_run(shared_job, backend):
    """Only rank 0 compiles, so a call that moved or vanished would pair with the wrong one."""

    def program(x):
        hvd.allreduce(x[:1])
        used_last = hvd.allreduce(x[:2].sin().cos(), op=hvd.Sum)
        hvd.broadcast(x[:3], 0)
        hvd.broadcast(x[:3], 0)
        used_first = hvd.allreduce(x, op=hvd.Sum)
        return used_first.sum() + used_last.sum()

    def use():
        function = torch.compile(program, fullgraph=True, backend=backend)
        return (program if hvd.rank() else function)(torch.zeros(4)).item()

    assert shared_job(use) == [4, 4]


def test_an_error_keeps_its_type_and_names_the_operation(shared_job):
    def use():
        function = torch.compile(
            lambda x: hvd.allreduce(x, name="w") + 1, fullgraph=True, backend="aot_eager"
        )
        raised(hvd.MismatchError, function, torch.ones(2 + hvd.rank()), match='"w": shapes differ')

    shared_job(use)
