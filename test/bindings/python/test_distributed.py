"""The back end of torch.distributed, call by call, on one job of three ranks."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import roundel.torch as hvd
from jobs import Job, kept, raised, wait_until

SIZE = 3
sync_and_async = pytest.mark.parametrize("async_op", [False, True])


@pytest.fixture(scope="module")
def job():
    with Job(SIZE, init=False, ROUNDEL_DEADLOCK_TIMEOUT=1, GLOO_SOCKET_IFNAME="lo") as job:
        # Keep the store open, or a rank might connect just as rank 0 garbage-collects it.
        job.run(lambda: kept.update(store=next(dist.rendezvous("env://"))))
        yield job
        assert job.finish() == 0, job.output


@pytest.fixture
def ranks(job):
    """Runs `function(rank)` on every rank, with a new default group for each test."""
    job.run(lambda: dist.init_process_group("roundel"))
    yield lambda function: job.run(lambda: function(dist.get_rank()))
    job.run(lambda: dist.is_initialized() and dist.destroy_process_group())


def call(collective, *arguments, async_op, **keywords):
    work = collective(*arguments, async_op=async_op, **keywords)
    assert (work is not None) == async_op
    if async_op:
        work.wait()


def input_of(rank):
    """A strided view whose values differ from rank to rank."""
    return (torch.arange(12.0).view(3, 4) + 100 * rank).t()[::2]


def all_inputs():
    return torch.stack([input_of(rank) for rank in range(SIZE)])


def summed(value, group=None):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@sync_and_async
def test_reductions(ranks, async_op):
    def check(rank):
        whole = all_inputs()
        for op, expected in [
            (ReduceOp.SUM, whole.sum(0)),
            (ReduceOp.AVG, whole.mean(0)),
            (ReduceOp.MIN, whole[0]),
            (ReduceOp.MAX, whole[2]),
            (ReduceOp.PRODUCT, whole.prod(0)),
            (ReduceOp.PREMUL_SUM(0.5), whole.sum(0) / 2),
        ]:
            call(dist.all_reduce, tensor := input_of(rank), op, async_op=async_op)
            torch.testing.assert_close(tensor, expected)
            assert torch.equal(tensor._base[:, 1::2], input_of(rank)._base[:, 1::2])
            call(dist.reduce, tensor := input_of(rank), 1, op, async_op=async_op)
            torch.testing.assert_close(tensor, expected if rank == 1 else input_of(rank))

            output = torch.empty(3, 2).t()
            parts = [input_of(rank) for _ in range(SIZE)]
            parts[1] = torch.zeros(2, 3)
            call(dist.reduce_scatter, output, parts, op, async_op=async_op)
            torch.testing.assert_close(output, expected * (rank != 1))
            joined = torch.cat(parts)
            output = joined[2 * rank : 2 * rank + 2]
            call(dist.reduce_scatter_single, output, joined, op, async_op=async_op)
            torch.testing.assert_close(output, expected * (rank != 1))

        for op, expected in [(ReduceOp.SUM, [True, True]), (ReduceOp.BAND, [False, True])]:
            call(dist.all_reduce, flags := torch.tensor([rank == 1, True]), op, async_op=async_op)
            assert flags.tolist() == expected

    ranks(check)


@sync_and_async
def test_transfers(ranks, async_op):
    def check(rank):
        def empties():
            return [torch.empty(3, 2).t() for _ in range(SIZE)]

        call(dist.broadcast, tensor := input_of(rank), 2, async_op=async_op)
        assert torch.equal(tensor, input_of(2))
        call(dist.all_gather, parts := empties(), input_of(rank), async_op=async_op)
        assert torch.equal(torch.stack(parts), all_inputs())
        call(dist.all_gather_single, whole := torch.empty(6, 3), input_of(rank), async_op=async_op)
        assert torch.equal(whole, all_inputs().flatten(0, 1))

        parts, whole = (empties(), torch.empty(3, 2, 3)) if rank == 1 else (None, None)
        call(dist.gather, input_of(rank), parts, 1, async_op=async_op)
        call(dist.gather_single, input_of(rank), whole, 1, async_op=async_op)
        assert rank != 1 or torch.equal(torch.stack(parts), all_inputs())
        assert rank != 1 or torch.equal(whole, all_inputs())
        call(dist.scatter, tensor := empties()[0], parts, 1, async_op=async_op)
        assert torch.equal(tensor, input_of(rank))

        # Each rank sends m elements to rank m.
        given = [torch.full((m,), 10 * rank + m) for m in range(SIZE)]
        expected = [[10 * sender + rank] * rank for sender in range(SIZE)]
        parts = [torch.empty(rank, dtype=torch.int64) for _ in range(SIZE)]
        call(dist.all_to_all, parts, given, async_op=async_op)
        assert [part.tolist() for part in parts] == expected
        whole, splits = torch.empty(SIZE * rank, dtype=torch.int64), ([rank] * SIZE, [0, 1, 2])
        call(dist.all_to_all_single, whole, torch.cat(given), *splits, async_op=async_op)
        assert whole.view(SIZE, rank).tolist() == expected
        call(
            dist.all_to_all_single,
            whole := torch.empty(3, 2),
            input_of(rank).t(),
            async_op=async_op,
        )
        assert torch.equal(whole, all_inputs()[:, :, rank])
        call(dist.barrier, async_op=async_op)

    ranks(check)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_forms(ranks):
    def check(rank):
        given = [input_of(rank), torch.tensor([float(rank)])]
        gathered = [[torch.empty_like(each) for each in given] for _ in range(SIZE)]
        dist.all_gather_coalesced(gathered, given)
        assert torch.equal(gathered[2][0], input_of(2))
        assert gathered[1][1] == 1
        wholes = [torch.empty(6, 3), torch.empty(3)]
        with dist._coalescing_manager():
            for whole, tensor in zip(wholes, given, strict=True):
                dist.all_gather_single(whole, tensor)
        assert wholes[1].tolist() == [0, 1, 2]
        with dist._coalescing_manager():
            for whole, tensor in zip(wholes, given, strict=True):
                dist.reduce_scatter_single(tensor, whole)
        assert torch.equal(given[0], SIZE * input_of(rank))
        dist.all_reduce_coalesced(given, async_op=True).wait()
        assert given[1] == 9

    ranks(check)


def test_objects(ranks):
    def check(rank):
        dist.broadcast_object_list(box := [{"from": rank}], 1)
        assert box == [{"from": 1}]
        dist.all_gather_object(names := [None] * SIZE, "x" * rank)
        assert names == ["", "x", "xx"]
        dist.gather_object(2**rank, found := [None] * SIZE if rank == 2 else None, 2)
        assert found == ([1, 2, 4] if rank == 2 else None)
        dist.scatter_object_list(box, names if rank == 0 else None, 0)
        assert box == ["x" * rank]

    ranks(check)


def test_point_to_point(ranks):
    def check(rank):
        left, right = (rank - 1) % SIZE, (rank + 1) % SIZE
        tensor = torch.empty(3, 2).t()
        ring = [dist.P2POp(dist.isend, input_of(rank), right), dist.P2POp(dist.irecv, tensor, left)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert torch.equal(tensor, input_of(left))

        tags = [7, 0, 7, 0, 8]
        if rank == 1:
            works = [dist.isend(torch.tensor(i), 2, tag=tag) for i, tag in enumerate(tags)]
            dist.send_object_list(["last"], 0)
            assert all(work.wait() for work in works)
        elif rank == 2:
            for tag, expected in [(8, 4), (0, 1), (7, 0), (7, 2), (0, 3)]:
                dist.recv(tensor := torch.tensor(-1), 1, tag=tag)
                assert tensor == expected
        else:
            dist.recv_object_list(box := [None], 1)
            assert box == ["last"]

    ranks(check)


def test_groups(ranks):
    def check(rank):
        low, high, twin = (dist.new_group(each) for each in ([0, 1], [1, 2], [1, 2]))
        if rank < 2:
            assert summed(rank + 1, low) == 3
            dist.destroy_process_group(low)
            raised(ValueError, low.allreduce, input_of(rank), match="has been destroyed")
        if rank > 0:
            dist.broadcast(tensor := input_of(rank), 2, high)
            assert torch.equal(tensor, input_of(2))
            # Groups are independent, so their calls may come in either order.
            tensors = {high: torch.tensor(1), twin: torch.tensor(10)}
            order = list(tensors)[:: 1 if rank == 1 else -1]
            for work in [dist.all_reduce(tensors[g], group=g, async_op=True) for g in order]:
                work.wait()
            assert list(tensors.values()) == [2, 20]
        assert summed(1, dist.new_group()) == summed(1, dist.new_group(backend="gloo")) == SIZE

    ranks(check)


def test_ranks_continue_after_rank_0_has_finished(ranks):
    def check(rank):
        group = dist.new_group([1, 2])
        if rank > 0:
            time.sleep(0.2)
            assert summed(rank, group) == 3
        dist.destroy_process_group()
        assert not hvd.is_initialized()

    ranks(check)


def test_a_failing_rank_leaves_at_once(ranks):
    def check(rank):
        try:
            summed(1 // (rank - 2))
        except ZeroDivisionError:
            dist.destroy_process_group()
        except hvd.PeerError as error:
            return error.ranks

    assert ranks(check) == [[2], [2], None]


def test_an_abort_reaches_the_other_ranks(ranks):
    def check(rank):
        hvd.init()  # Keeps the rank in the job, so the others see the abort and not a lost peer.
        if rank == 1:
            dist.group.WORLD.abort()
        else:
            raised(hvd.AbortedError, dist.barrier, match="rank 1 .*process group was aborted")

    ranks(check)
    ranks(lambda rank: hvd.shutdown())


def test_work_ends_without_a_wait(ranks):
    def check(rank):
        def reduce_again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(reduce_again)
        wait_until(future.done)
        assert future.value().tolist() == [9, 9]
        wait_until(lambda: "roundel-future" not in [each.name for each in threading.enumerate()])

        work = dist.all_gather_single(whole := torch.zeros(3), torch.ones(1), async_op=True)
        wait_until(work.is_completed)
        assert whole.sum() == work.result()[0].sum() == SIZE
        wholes = torch.zeros(200, SIZE)
        for whole in wholes:
            dist.all_gather_single(whole, torch.ones(1), async_op=True)
        dist.barrier()
        assert wholes.all()

    ranks(check)


def test_autograd_does_not_notice_a_write(ranks):
    def check(rank):
        weight = torch.nn.Parameter(torch.ones(SIZE))
        loss = (weight * weight).sum()
        dist.broadcast(weight, 0)
        dist.all_gather_single(weight, torch.ones(1))
        loss.backward()
        return weight.grad.tolist()

    assert ranks(check) == [[2, 2, 2]] * SIZE


@pytest.mark.parametrize(
    ("mismatched", "message"),
    [
        (lambda t: dist.all_reduce(t, ReduceOp.MAX), "ops differ: ranks 0-1 .*Sum, rank 2 .*Max"),
        (lambda t: dist.all_reduce(t.int()), "dtypes differ: .*float32, rank 2 .*int32"),
        (lambda t: dist.all_reduce(t.t()), r"shapes differ: .*\[2, 3\], rank 2 .*\[3, 2\]"),
        (lambda t: dist.broadcast(t, 0), "collectives differ: .*allreduce, rank 2 .*broadcast"),
    ],
    ids=["op", "dtype", "shape", "collective"],
)
def test_a_mismatch_is_named(ranks, mismatched, message):
    def check(rank):
        def later(tensor):
            dist.all_reduce(tensor, async_op=True).wait()

        def by_future(tensor):
            dist.all_reduce(tensor, async_op=True).get_future().wait()

        def by_polling(tensor):
            wait_until(dist.all_reduce(tensor, async_op=True).is_completed)

        for usual in (dist.all_reduce, later, by_future, by_polling):
            form = mismatched if rank == 2 else usual
            assert raised(hvd.MismatchError, form, torch.ones(2, 3), match=message).ranks == [2]
        assert summed(1) == SIZE

    ranks(check)


def test_other_disagreements(ranks):
    def check(rank):
        tensor = torch.ones((3, 2) if rank == 2 else (2, 3))
        raised(hvd.MismatchError, dist.all_gather_single, torch.empty(18), tensor, match="shapes")
        raised(hvd.DeadlockError, dist.reduce, torch.ones(1), rank // 2, match="reduce to rank 1")
        arguments = (torch.empty(3), torch.ones(3), [2, 0, 1], [1, 1, 1])
        raised(hvd.MismatchError, dist.all_to_all_single, *arguments, match="rank 0 sent 1 ")
        dist.reduce(tensor := torch.ones(1), 0)
        return tensor.item()

    assert ranks(check)[0] == SIZE


def test_tags_pair_again_after_a_deadlock(ranks):
    def check(rank):
        tensor = input_of(rank)
        if rank < 2:
            transfer = (dist.send, dist.recv)[rank]
            raised(hvd.DeadlockError, transfer, tensor, 1 - rank, None, 7 + rank, match="isend")
            transfer(tensor, 1 - rank, tag=7)
            assert torch.equal(tensor, input_of(0))

    ranks(check)


def test_ddp_raises_for_a_rank_that_is_out_of_step(ranks):
    def check(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        loss = model(torch.ones(2)).sum()
        step = (lambda: summed(1.0)) if rank == 2 else loss.backward
        raised(RuntimeError, step, match=r"shapes differ: ranks 0-1 .*\[3\], rank 2 .*\[\]")

    ranks(check)


def test_timeouts_name_the_late_rank(ranks):
    def check(rank):
        brief = timedelta(seconds=0.1)
        group = dist.new_group(timeout=brief)
        for attempt in (
            lambda: dist.all_reduce(torch.ones(1), group=group),
            lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(brief),
            lambda: dist.monitored_barrier(timeout=brief),
        ):
            if rank == 2:
                hvd.store.get("gave up")
                hvd.store.delete("gave up")
            assert 2 in raised(hvd.CollectiveTimeoutError, attempt).ranks
            if rank == 0:
                hvd.store.set("gave up", 1)
            hvd.allreduce(1, name="in step")

    ranks(check)


def test_rejected_calls_name_their_cause(ranks):
    def check(rank):
        one, everyone = torch.ones(1), list(range(SIZE))
        for message, function, *arguments in [
            ("ReduceOp.BXOR", dist.all_reduce, one.int(), ReduceOp.BXOR),
            ("sparse", dist.all_reduce, one.to_sparse()),
            ("any source", dist.recv, one),
            ("sort_ranks", lambda: dist.new_group(everyone[::-1], sort_ranks=False)),
            ("local_sync", lambda: dist.new_group([rank], use_local_synchronization=True)),
        ]:
            raised(NotImplementedError, function, *arguments, match=message)
        for message, function, *arguments in [
            ("2 tensors for a group of 3", dist.all_gather, [one, one], one),
            (r"tensor 1 of the list is .*\[2\]", dist.all_gather, [one, torch.ones(2), one], one),
            (r"\[4\] is not 3 times", dist.all_gather_single, torch.ones(4), one),
            ("do not split equally", dist.all_to_all_single, torch.ones(4), torch.ones(4)),
            ("no rank 5", dist.broadcast, one, 5),
        ]:
            raised(ValueError, function, *arguments, match=message)

    ranks(check)


def test_a_refused_init_leaves_no_sets_in_the_job_of_the_back_end(job):
    def check():
        dist.init_process_group("roundel")
        sets = [hvd.ProcessSet([0, 2]), hvd.ProcessSet([1])]
        with pytest.raises(ValueError, match="already process set 1"):
            hvd.init(process_sets=[sets[1], [1]])
        hvd.init(process_sets=sets)
        ids = [each.process_set_id for each in sets]
        hvd.barrier()
        hvd.shutdown()
        dist.destroy_process_group()
        return ids

    assert job.run(check) == [[1, 2]] * 3


@pytest.mark.parametrize("first_to_start", ["roundel", "pytorch"])
@pytest.mark.parametrize("first_to_end", ["roundel", "pytorch"])
def test_beside_roundel_torch(job, first_to_start, first_to_end):
    def check():
        pair = hvd.ProcessSet([0, 2])
        starts = [lambda: hvd.init(process_sets=[pair]), lambda: dist.init_process_group("roundel")]
        for start in starts[:: 1 if first_to_start == "roundel" else -1]:
            start()
        rank = hvd.rank()
        assert rank == dist.get_rank() == int(os.environ["LOCAL_RANK"])
        group, _ = dist.new_group([0, 2]), dist.new_group([0, 1])
        assert hvd.remove_process_set(hvd.add_process_set([0, 1]))
        if first_to_end == "roundel":
            hvd.shutdown()
            assert rank == 1 or summed(rank, group) == 2
            dist.destroy_process_group()
        else:
            dist.destroy_process_group()
            assert rank == 1 or hvd.allreduce(rank, op=hvd.Sum, process_set=pair) == 2
            hvd.barrier()
            hvd.shutdown()
        return hvd.is_initialized()

    assert job.run(check) == [False] * SIZE


def test_beside_another_back_end(job):
    def check():
        dist.init_process_group("cpu:roundel,cuda:gloo")
        pair = dist.new_group([0, 2])
        assert dist.get_rank() == 1 or summed(1, pair) == 2
        assert hvd.is_initialized()
        dist.destroy_process_group()

    job.run(check)


def test_ranks_on_several_hosts_rendezvous_through_the_store(job):
    def check():
        rank = int(os.environ["RANK"])
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("ROUNDEL_RENDEZVOUS")
            patch.setattr("roundel._native.machine_id", lambda: f"machine {rank}")
            # The ranks are renumbered, so the launcher's numbering must be ignored.
            dist.init_process_group("roundel", rank=-rank % SIZE, world_size=SIZE)
            assert "ROUNDEL_RENDEZVOUS" not in os.environ
        dist.broadcast(tensor := torch.tensor(rank), 1)
        dist.destroy_process_group()
        return tensor.item()

    assert job.run(check) == [2] * SIZE


def test_an_old_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    arguments = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    raised(RuntimeError, dist.init_process_group, "roundel", **arguments, match="2.14 or later")


@sync_and_async
def test_a_call_that_one_rank_refuses_does_not_shift_the_later_ones(ranks, async_op):
    def use(rank):
        group = dist.new_group(range(SIZE))
        if rank == 1:
            expanded = torch.ones(1).expand(2)
            raised(ValueError, call, dist.all_reduce, expanded, group=group, async_op=async_op)
        tensors = [torch.full([2], value) for value in (1.0, 10.0)]
        for work in [dist.all_reduce(each, group=group, async_op=True) for each in tensors]:
            work.wait()
        return [each.tolist() for each in tensors]

    assert ranks(use) == [[[3, 3], [30, 30]]] * SIZE
