"""PyTorch's debugging tools and Roundel's own, under the back end."""

import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from distributed_calls import SIZE, needs_torch, summed
from jobs import raised


def make_ddp():
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))


def test_the_profiler_has_a_span_for_each_call(ranks):
    def check(rank):
        model = make_ddp()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(torch.ones(2)).backward()
            dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        return {each.name for each in profile.events() if each.name.startswith("roundel")}

    assert ranks(check) == [{"roundel:all_reduce", "roundel:broadcast", "roundel:wait"}] * SIZE


def test_the_debug_level_detail(processes):
    def check():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("roundel")
        make_ddp()(torch.ones(2)).backward()
        total = summed(1), summed(1, dist.new_group())
        raised(RuntimeError, dist.all_reduce, torch.ones(1 + dist.get_rank()), match="shape")
        dist.destroy_process_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        return total

    assert processes(check) == [(SIZE, SIZE)] * SIZE


def test_a_timeout_under_ddp_has_the_stack_of_the_late_rank(ranks):
    def load_batch():
        hvd.store.get("gave up")

    def check(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(2, 1), process_group=group
        )
        if rank == 2:
            return load_batch()
        error = raised(RuntimeError, model(torch.ones(2)).backward)
        hvd.store.set("gave up", 1)
        return str(error)

    assert re.search(r"rank 2 [^$]*line \d+ in load_batch", ranks(check)[0])


def test_the_report_names_the_slow_rank_of_ddp(processes):
    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROUNDEL_REPORT", "1")
            dist.init_process_group("roundel")
        model = make_ddp()
        for _ in range(5):
            time.sleep(0.1 if dist.get_rank() == 1 else 0)
            model(torch.ones(2)).backward()
        report = hvd.report()
        dist.destroy_process_group()
        return report and max(range(SIZE), key=lambda rank: report["ranks"][rank]["late_seconds"])

    assert processes(check)[0] == 1


@needs_torch("2.14")
def test_the_compiler_stays_out_of_the_back_end(ranks):
    def check(rank):
        from torch._dynamo.convert_frame import input_codes

        def function(tensor):
            dist.barrier(async_op=True).wait()
            return tensor + 1

        torch.compile(function, backend="eager")(torch.ones(1))
        codes = filter(None, (each() for each in input_codes.seen))
        return [each.co_name for each in codes if "roundel/torch/_distributed" in each.co_filename]

    assert ranks(check) == [[]] * SIZE
