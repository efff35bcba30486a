"""How groups are created and destroyed, and how they share a job."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from distributed_calls import (
    SIZE,
    all_gather_single,
    input_of,
    needs_torch,
    summed,
)
from jobs import raised
from roundel import _native


def test_groups(ranks):
    def check(rank):
        low, high, twin = (dist.new_group(each) for each in ([0, 1], [1, 2], [1, 2]))
        if rank < 2:
            assert summed(rank + 1, low) == 3
            dist.destroy_process_group(low)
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


def test_members_alone_create_a_group(ranks):
    def check(rank):
        if rank > 0:
            pair = dist.new_group([1, 2], use_local_synchronization=True)
            assert summed(rank, pair) == 3

    ranks(check)


@needs_torch("2.14")
def test_split_groups_and_unsorted_ranks(ranks):
    def check(rank):
        part = dist.split_group(split_ranks=[[0, 2], [1]])
        assert summed(rank, part) == (1 if rank == 1 else 2)
        backwards = dist.new_group([2, 1, 0], sort_ranks=False)
        all_gather_single(whole := torch.empty(3), torch.tensor([float(rank)]), backwards)
        return dist.get_rank(backwards), whole.tolist()

    assert ranks(check) == [(2 - rank, [2, 1, 0]) for rank in range(SIZE)]


def test_another_back_ends_options_are_taken(ranks):
    def check(rank):
        options = dist.ProcessGroupGloo._Options()
        return summed(1, dist.new_group(pg_options=options))

    assert ranks(check) == [SIZE] * SIZE


def test_a_destroyed_group_is_freed(ranks):
    def check(rank):
        ids = []
        for _ in range(20):
            group = dist.new_group()
            ids.append(group._get_backend(torch.device("cpu")).communicator.id)
            assert summed(1, group) == SIZE
            dist.destroy_process_group(group)
        dist.new_group()  # Old versions of PyTorch do not tell the back end any earlier.
        raised(ValueError, group.allreduce, input_of(rank), match="has been destroyed")
        for each in ids:
            raised(ValueError, _native.group_destroy, each, match="has been destroyed")

    ranks(check)


def test_a_call_fails_if_a_member_destroys_the_group_instead(ranks):
    def check(rank):
        group = dist.new_group()
        if rank == 1:
            group._get_backend(torch.device("cpu")).shutdown()
        else:
            raised(hvd.PeerError, summed, 1, group, match="rank 1 .* has destroyed its group")
        assert summed(1) == SIZE

    ranks(check)


def test_some_ranks_use_roundel_and_the_default_group_does_not(processes):
    def check():
        dist.init_process_group("gloo")
        pair = dist.new_group([1, 2], backend="roundel")
        total = summed(dist.get_rank(), pair)
        dist.barrier()
        dist.destroy_process_group()
        return total

    assert processes(check) == [0, 3, 3]


def test_ranks_continue_after_rank_0_has_finished(ranks):
    def check(rank):
        group = dist.new_group([1, 2])
        if rank > 0:
            time.sleep(0.2)
            assert summed(rank, group) == 3
        dist.destroy_process_group()
        assert not hvd.is_initialized()

    ranks(check)


def test_a_refused_init_leaves_no_sets_in_the_job_of_the_back_end(processes):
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

    assert processes(check) == [[1, 2]] * 3


@pytest.mark.parametrize("first_to_start", ["roundel", "pytorch"])
@pytest.mark.parametrize("first_to_end", ["roundel", "pytorch"])
def test_beside_roundel_torch(processes, first_to_start, first_to_end):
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

    assert processes(check) == [False] * SIZE


def test_beside_another_back_end(processes):
    def check():
        dist.init_process_group("cpu:roundel,cuda:gloo")
        pair = dist.new_group([0, 2])
        assert dist.get_rank() == 1 or summed(1, pair) == 2
        assert hvd.is_initialized()
        dist.destroy_process_group()

    processes(check)


def test_ranks_on_several_hosts_rendezvous_through_the_store(processes):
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

    assert processes(check) == [2] * SIZE
