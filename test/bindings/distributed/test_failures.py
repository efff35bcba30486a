"""What the back end reports when ranks disagree, are late or fail."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import roundel.torch as hvd
from distributed_calls import SIZE, all_gather_single, call, input_of, summed, sync_and_async
from jobs import raised, wait_until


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
            if usual is by_future and torch.__version__ < "2.16":
                raised(
                    RuntimeError,
                    mismatched if rank == 2 else usual,
                    torch.ones(2, 3),
                    match=message,
                )
                continue
            form = mismatched if rank == 2 else usual
            assert raised(hvd.MismatchError, form, torch.ones(2, 3), match=message).ranks == [2]
        assert summed(1) == SIZE

    ranks(check)


def test_other_disagreements(ranks):
    def check(rank):
        tensor = torch.ones((3, 2) if rank == 2 else (2, 3))
        raised(hvd.MismatchError, all_gather_single, torch.empty(18), tensor, match="shapes")
        raised(hvd.MismatchError, dist.reduce, torch.ones(1), rank // 2, match="roots differ")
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
        raised(RuntimeError, step, match=r"shapes differ: ranks 0-1 .*\[3\], rank 2 .*\[1\]")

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
        one = torch.ones(1)
        for message, function, *arguments in [
            ("float32 tensors have no", dist.all_reduce, one, ReduceOp.BXOR),
            ("must be SUM or AVG", dist.all_reduce, one.to_sparse(), ReduceOp.MAX),
            ("2 tensors for a group of 3", dist.all_gather, [one, one], one),
            (r"\[4\]", all_gather_single, torch.ones(4), one),
            ("do not split equally", dist.all_to_all_single, torch.ones(4), torch.ones(4)),
            ("no rank 5", dist.broadcast, one, 5),
        ]:
            raised(ValueError, function, *arguments, match=message)
        assert summed(1) == SIZE

    ranks(check)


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


def test_a_receive_from_any_rank_is_stuck_only_if_all_senders_are(ranks):
    def check(rank):
        tensor = torch.tensor(rank)
        if rank == 0:
            assert dist.recv(tensor) == 2
            dist.send(tensor, 1)
        elif rank == 1:
            dist.recv(tensor, 0)
        else:
            time.sleep(1.5)  # Longer than the deadlock timeout.
            dist.send(tensor, 0)
        assert tensor == 2
        raised(hvd.DeadlockError, dist.recv, tensor, match="any rank")

    ranks(check)


def test_a_receive_from_any_rank_times_out_and_outlives_one_sender(ranks):
    def check(rank):
        group, tensor = dist.new_group(), torch.tensor(rank)
        end = group._get_backend(torch.device("cpu"))
        if rank == 0:
            work = dist.irecv(tensor, group=group)
            raised(hvd.CollectiveTimeoutError, work.wait, timedelta(seconds=0.05))
        elif rank == 1:
            end.shutdown()
        dist.barrier()
        if rank == 0:
            assert dist.recv(tensor, group=group) == tensor == 2
            raised(hvd.PeerError, dist.recv, tensor, None, group, match="destroyed its group")
        elif rank == 2:
            dist.send(tensor, 0, group)
            end.shutdown()

    ranks(check)


def test_an_explicit_timeout_wins_over_the_stall_deadline(processes):
    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS", "0.3")
            dist.init_process_group("roundel", timeout=timedelta(minutes=5))
        time.sleep(1.5 if dist.get_rank() == 2 else 0)
        total = summed(1)
        dist.destroy_process_group()
        return total

    assert processes(check) == [SIZE] * SIZE
