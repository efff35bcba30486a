"""The calls of torch.distributed, one by one."""

import threading
import time
import weakref

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

import roundel.torch as hvd
from distributed_calls import (
    SIZE,
    all_gather_single,
    all_inputs,
    call,
    input_of,
    needs_torch,
    reduce_scatter_single,
    sync_and_async,
)
from jobs import raised, wait_until
from roundel._compat import zip_strict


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
            (dist._make_nccl_premul_sum(0.5), whole.sum(0) / 2),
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
            call(reduce_scatter_single, output, joined, op, async_op=async_op)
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
        call(all_gather_single, whole := torch.empty(6, 3), input_of(rank), async_op=async_op)
        assert torch.equal(whole, all_inputs().flatten(0, 1))

        parts = empties() if rank == 1 else None
        call(dist.gather, input_of(rank), parts, 1, async_op=async_op)
        assert rank != 1 or torch.equal(torch.stack(parts), all_inputs())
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
        dist.monitored_barrier()

    ranks(check)


def test_coalesced_forms(ranks):
    def check(rank):
        given = [input_of(rank), torch.tensor([float(rank)])]
        gathered = [[torch.empty_like(each) for each in given] for _ in range(SIZE)]
        dist.all_gather_coalesced(gathered, given)
        assert torch.equal(gathered[2][0], input_of(2))
        assert gathered[1][1] == 1
        wholes = [torch.empty(6, 3), torch.empty(3)]
        with _coalescing_manager():
            for whole, tensor in zip_strict(wholes, given):
                all_gather_single(whole, tensor)
        assert wholes[1].tolist() == [0, 1, 2]
        with _coalescing_manager():
            for whole, tensor in zip_strict(wholes, given):
                reduce_scatter_single(tensor, whole)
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
            assert all(work.wait() for work in works)
        elif rank == 2:
            for tag, expected in [(8, 4), (0, 1), (7, 0), (7, 2), (0, 3)]:
                dist.recv(tensor := torch.tensor(-1), 1, tag=tag)
                assert tensor == expected

    ranks(check)


def test_futures_reuse_their_threads(ranks):
    def check(rank):
        before = threading.active_count()
        for tag in range(30):
            transfer = dist.isend if rank == 0 else dist.irecv
            if rank < 2:
                transfer(torch.ones(1), 1 - rank, tag=tag).get_future().wait()
        # A thread may still be on its way back when the next future needs one.
        assert threading.active_count() < before + 15

    ranks(check)


def test_work_ends_without_a_wait(ranks):
    def check(rank):
        def reduce_again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(reduce_again)
        wait_until(future.done)
        assert future.value().tolist() == [9, 9]

        work = all_gather_single(whole := torch.zeros(3), torch.ones(1), async_op=True)
        wait_until(work.is_completed)
        assert whole.sum() == work.result()[0].sum() == SIZE
        wholes = torch.zeros(200, SIZE)
        for whole in wholes:
            all_gather_single(whole, torch.ones(1), async_op=True)
        dist.barrier()
        assert wholes.all()

    ranks(check)


def test_autograd_does_not_notice_a_write(ranks):
    def check(rank):
        weight = torch.nn.Parameter(torch.ones(SIZE))
        loss = (weight * weight).sum()
        dist.broadcast(weight, 0)
        all_gather_single(weight, torch.ones(1))
        loss.backward()
        return weight.grad.tolist()

    assert ranks(check) == [[2, 2, 2]] * SIZE


@needs_torch("2.16")
def test_the_newest_forms(ranks):
    def check(rank):
        dist.gather_single(input_of(rank), whole := torch.empty(3, 2, 3) if rank == 1 else None, 1)
        assert rank != 1 or torch.equal(whole, all_inputs())
        if rank == 1:
            dist.send_object_list(["last"], 0)
        elif rank == 0:
            assert dist.recv_object_list(box := [None], 1) == 1
            assert box == ["last"]

    ranks(check)


def test_calls_that_share_a_tensor_take_effect_in_order(ranks):
    def check(rank):
        tensor, copy = torch.full([1000], rank + 1), torch.zeros(1000, dtype=torch.int64)
        works = [
            dist.all_reduce(tensor, async_op=True),
            dist.all_reduce(tensor[500:], async_op=True),
            dist.broadcast(tensor[rank : rank + 600], 2, async_op=True),
            dist.all_reduce(tensor, ReduceOp.MAX, async_op=True),
            dist.irecv(copy, (rank - 1) % SIZE),
            dist.isend(tensor, (rank + 1) % SIZE),
        ]
        assert all(work.wait() for work in reversed(works))
        return copy.tolist()

    assert ranks(check) == [[6] * 498 + [18] * 502] * SIZE


def test_a_list_of_tensors_on_each_rank(ranks):
    def check(rank):
        tensors = [torch.full([2], 1.0), torch.full([2], 10.0 * rank)]
        dist.group.WORLD.allreduce(tensors).wait()
        totals = [each.tolist() for each in tensors]
        gathered = torch.zeros(2, 2 * SIZE, 1)
        given = [torch.tensor([10.0 * rank + index]) for index in range(2)]
        dist.group.WORLD.allgather([list(each) for each in gathered], given).wait()
        assert gathered.flatten(1).tolist() == [[0, 1, 10, 11, 20, 21]] * 2
        tensors = [torch.full([2], rank), torch.full([2], -1)]
        dist.group.WORLD.broadcast(tensors, dist.BroadcastOptions()).wait()
        return totals, [each.tolist() for each in tensors]

    assert ranks(check) == [([[33, 33]] * 2, [[0, 0]] * 2)] * SIZE


def test_a_receive_from_any_rank_takes_each_sender_once(ranks):
    def check(rank):
        if rank != 0:
            time.sleep(0.05 * rank)
            dist.send(torch.tensor(100), 0, tag=1)
            dist.send(torch.tensor(10 * rank), 0)
            return None
        early = [torch.tensor(0), torch.tensor(0)]
        works = [dist.irecv(each) for each in early]
        senders = {dist.recv(torch.tensor(0), tag=1) for _ in works}
        assert all(work.wait() for work in works)
        return senders, sorted(each.item() for each in early)

    assert ranks(check)[0] == ({1, 2}, [10, 20])


def test_a_ring_of_one_rank_sends_to_itself(ranks):
    def check(rank):
        group, tensor = dist.group.WORLD, torch.empty(2, 3)
        receiving = group.recv([tensor], rank, 0)
        raised(hvd.DeadlockError, receiving.wait, match="transfer to itself")
        assert group.send([input_of(rank)], rank, 0).wait()
        assert receiving.wait()
        assert torch.equal(tensor, input_of(rank))

    ranks(check)


def test_a_callback_may_wait_for_a_later_future(ranks):
    def check(rank):
        if rank != 0:
            dist.recv(torch.empty(1), 0)  # So rank 0's callback is there before its future ends.
        first, second = (
            dist.all_reduce(torch.full((1,), value), async_op=True).get_future()
            for value in (6.0, 2.0)
        )
        quotient = first.then(lambda future: future.value()[0] / second.wait()[0])
        for other in range(1, SIZE) if rank == 0 else ():
            dist.send(torch.ones(1), other)
        return quotient.wait().item()

    assert ranks(check) == [3] * SIZE


def test_coalesced_tensors_of_bools_and_numbers_are_each_summed(ranks):
    def check(rank):
        group, options = dist.group.WORLD, dist.AllreduceCoalescedOptions()
        tensors = [torch.full((SIZE,), rank == 1), torch.ones(SIZE)]
        parts = [each.new_zeros(1) for each in tensors]
        with _coalescing_manager():
            for part, tensor in zip_strict(parts, tensors):
                reduce_scatter_single(part, tensor)
        group.allreduce_coalesced(tensors, options).wait()
        return [each[0].item() for each in (*parts, *tensors)]

    assert ranks(check) == [[True, SIZE, True, SIZE]] * SIZE


def test_coalesced_tensors_may_overlap(ranks):
    def check(rank):
        tensor = torch.arange(4.0)
        with _coalescing_manager():
            for part in tensor[:3], tensor[1:], tensor[1:]:
                dist.all_reduce(part)
        return tensor.tolist()

    assert ranks(check) == [[0, 3, 6, 9]] * SIZE


def test_a_scalar_pairs_with_one_element_and_a_root_may_be_expanded(ranks):
    def check(rank):
        dist.all_reduce(total := torch.ones([1] * (rank % 2)))
        dist.broadcast(row := torch.ones(1).expand(2) if rank == 0 else torch.zeros(2), 0)
        return total.item(), row.tolist()

    assert ranks(check) == [(SIZE, [1, 1])] * SIZE


def test_a_send_outlasts_its_group(ranks):
    def check(rank):
        group, tensor = dist.new_group(), torch.full((1,), rank)
        work = dist.isend(tensor, 1, group) if rank == 0 else None
        if rank == 1:
            time.sleep(0.1)
            dist.recv(tensor, 0, group)
        dist.destroy_process_group(group)
        return work.wait() if work else tensor.item()

    assert ranks(check) == [True, 0, 2]


@needs_torch("2.14")
def test_a_blocking_call_frees_the_tensors_of_works_that_nobody_waits_for(ranks):
    def check(rank):
        tensor = torch.ones(1)
        reference = weakref.ref(tensor)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        dist.barrier()
        return reference() is None

    assert ranks(check) == [True] * SIZE
