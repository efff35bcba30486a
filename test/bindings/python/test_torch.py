"""What is particular to PyTorch's tensors, and the gradients of the collectives."""

import re

import pytest
import torch

import roundel.torch as hvd
from jobs import raised

NAMES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, n) for n in f"{NAMES} complex64 complex128".split() if hasattr(torch, n)]


class Subclass(torch.Tensor):
    pass


def test_every_dtype_goes_through_every_collective(shared_job):
    def use():
        rank = hvd.rank()
        for dtype in DTYPES:
            inputs = [torch.tensor([[1, r], [0, 1]]).to(dtype) for r in range(2)]
            outputs = {
                "product": (hvd.allreduce(inputs[rank], op=hvd.Product), [[1, 0], [0, 1]]),
                "broadcast": (hvd.broadcast(inputs[rank], 1), [[1, 1], [0, 1]]),
                "allgather": (hvd.allgather(inputs[rank][: rank + 1]), [[1, 0], [1, 1], [0, 1]]),
                "nothing": (hvd.allgather(inputs[rank][:0]), []),
                "alltoall": (
                    hvd.alltoall(inputs[rank]),
                    [[[1, 0], [1, 1]], [[0, 1], [0, 1]]][rank],
                ),
            }
            if dtype != torch.bool:
                summed = hvd.reducescatter(inputs[rank], op=hvd.Sum)
                outputs["reducescatter"] = (summed, [[[2, 1]], [[0, 2]]][rank])
            for name, (output, expected) in outputs.items():
                assert (output.dtype, output.tolist()) == (dtype, expected), name

    shared_job(use)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it has only some of these dtypes")
def test_float8_is_moved_but_not_reduced(shared_job):
    def use():
        for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"):
            dtype = getattr(torch, f"float8_{name}")
            own = (torch.tensor([1.0, 2.0]) * 4 ** hvd.rank()).to(dtype)
            moved = [hvd.broadcast(own, 1), hvd.allgather(own), hvd.alltoall(own)]
            assert {each.dtype for each in moved} == {dtype}
            exchanged = [[1, 4], [2, 8]][hvd.rank()]
            assert [each.float().tolist() for each in moved] == [[4, 8], [1, 2, 4, 8], exchanged]
            for reduce in (hvd.allreduce, hvd.reducescatter):
                raised(ValueError, reduce, own, match=f"float8_{name} tensors can be moved but not")
            raised(ValueError, hvd.store.add, "sum", own, match="cannot add")

    shared_job(use)


def test_ranks_may_lay_a_tensor_out_differently(shared_job):
    def use():
        values = torch.arange(2 * 3 * 4 * 5.0).view(2, 3, 4, 5)
        layouts = [
            lambda t: t.clone(),
            lambda t: t.contiguous(memory_format=torch.channels_last),
            lambda t: torch.stack([t, t], dim=-1)[..., 1],
            lambda t: torch.nn.Parameter(t.mT.contiguous().mT),
            lambda t: t.clone().as_subclass(Subclass),
        ]
        for index in range(len(layouts)):
            tensor = layouts[index - hvd.rank()](values * (hvd.rank() + 1))
            assert torch.equal(hvd.allreduce(tensor, op=hvd.Sum), 3 * values)
            assert hvd.allreduce_(tensor, op=hvd.Sum) is tensor
            assert torch.equal(tensor, 3 * values)

    shared_job(use)


def test_lazy_views_count_by_their_values(shared_job):
    def use():
        conjugate = torch.tensor([1 + 2j, 3 + 4j]).conj()
        assert hvd.allreduce(conjugate).tolist() == [1 - 2j, 3 - 4j]
        assert hvd.allgather(conjugate.imag).tolist() == [-2, -4, -2, -4]
        assert hvd.allreduce(torch.ones(1).expand(3), op=hvd.Sum).tolist() == [2, 2, 2]
        for tensor, words in [
            (conjugate, "conjugate or negative view"),
            (conjugate.imag, "conjugate or negative view"),
            (torch.ones(1).expand(3), "elements share memory"),
            (torch.ones(2, device="meta"), "tensors on meta are not supported"),
            (torch.ones(2).to_sparse(), "no sparse or nested tensor"),
            (torch.empty(2, dtype=torch.bits8), "torch.bits8 is not supported"),
        ]:
            with pytest.raises(ValueError, match=re.escape(words)):
                hvd.allreduce_(tensor)

    shared_job(use)


def test_autograd_notices_an_in_place_collective(shared_job):
    def use():
        weight = torch.ones(2, requires_grad=True)
        loss = (weight * weight).sum()
        hvd.synchronize(hvd.broadcast_async_(weight, 0))
        raised(RuntimeError, loss.backward, match="modified by an inplace operation")
        with torch.inference_mode():
            inferred = torch.ones(2)
        assert hvd.allreduce_(inferred, op=hvd.Sum).tolist() == [2, 2]

    shared_job(use)


def test_a_tensor_in_flight_outlives_the_callers_reference(shared_job):
    def use():
        handles = [hvd.allreduce_async(torch.full((50_000,), float(i))) for i in range(20)]
        others = [torch.full((50_000,), -1.0) for _ in handles]
        assert [hvd.synchronize(handle).unique().item() for handle in handles] == list(range(20))
        assert torch.stack(others).unique().item() == -1

    shared_job(use)


def test_flushing_subnormals_on_one_rank_does_not_part_the_replicas(shared_job):
    def use():
        tiny = torch.tensor([1], dtype=torch.int32).view(torch.float32)
        torch.set_flush_denormal(hvd.rank() == 0)
        total = hvd.allreduce(tiny, op=hvd.Sum)
        torch.set_flush_denormal(False)
        return total.view(torch.int32).item()

    assert shared_job(use) == [2, 2]


def test_the_store_takes_tensors(shared_job):
    def use():
        hvd.store.add("sum", torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True).T)
        hvd.barrier()
        return torch.equal(hvd.store.get("sum"), torch.full((3, 2), 2, dtype=torch.bfloat16))

    assert shared_job(use) == [True, True]


def test_gradients_are_horovods(shared_job):
    def use():
        rank = hvd.rank()

        def gradient(collective, rows=2):
            """For an upstream gradient of (rank + 1) * [1, 2, ...]."""
            tensor = torch.ones(rows, requires_grad=True)
            output = collective(tensor).mul_(1)
            output.backward((rank + 1.0) * torch.arange(1, len(output) + 1))
            return tensor.grad.tolist()

        return [
            gradient(lambda t: hvd.allreduce(t, op=hvd.Sum, prescale_factor=2)),
            gradient(lambda t: hvd.grouped_allreduce([torch.ones(1, dtype=torch.int32), t])[1]),
            gradient(lambda t: hvd.allreduce(t, compression=hvd.Compression.fp16)),
            gradient(hvd.allgather, rows=rank + 1),
            gradient(lambda t: hvd.broadcast(t, 1)),
            gradient(lambda t: hvd.alltoall(t, [1, rank])[0], rows=3),
            gradient(lambda t: hvd.reducescatter(t, op=hvd.Sum), rows=3),
        ]

    same = [[6, 12], [1.5, 3], [1.5, 3]]
    assert shared_job(use) == [
        [*same, [1.5], [0, 0], [1, 0, 0], [2, 4, 4]],
        [*same, [3, 4.5], [1.5, 3], [2, 2, 0], [2, 4, 4]],
    ]


def test_broadcast_parameters_names_what_differs(shared_job):
    def use():
        rank = hvd.rank()
        torch.manual_seed(rank)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model(torch.randn(4, 2))
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        loose = torch.tensor([rank])
        hvd.broadcast_parameters([loose], root_rank=1)
        assert loose.item() == 1

        raised(ValueError, hvd.broadcast_parameters, model.parameters(), 0, match="generator")
        with pytest.raises(hvd.MismatchError, match='"b": shapes differ'):
            hvd.broadcast_parameters({"a": loose, "b": torch.ones(rank + 1), "c": torch.ones(1)}, 0)
        with pytest.raises(hvd.MismatchError, match=r'"b": .* ranks \[0\] do not have it'):
            hvd.broadcast_parameters(dict.fromkeys("ab"[: rank + 1], loose), 0)
        hvd.broadcast_parameters([("c", loose)], 0)
        return {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    first, second = shared_job(use)
    assert first == second
    assert first["1.running_mean"] != [0, 0]


def test_memory_in_flight_outlives_its_tensors_data(shared_job):
    def use():
        tensor = torch.ones(20_000_000)
        if hvd.rank() == 1:
            hvd.store.get("replaced")
        handle = hvd.allreduce_async(tensor)
        tensor.data = torch.zeros(1)
        hvd.store.set("replaced", 1)
        return hvd.synchronize(handle).mean().item()

    assert shared_job(use) == [1, 1]
