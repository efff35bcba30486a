"""The timeline and the report."""

import collections
import json
import re
import resource
import signal
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, raised, wait_until
from roundel._compat import zip_strict


def tracks_of(path):
    """Each tensor's events, once it is clear that all spans are in order and closed."""
    events = json.loads(path.read_text())
    assert events[0]["args"]["start_time_since_epoch_in_micros"] > 0
    names = {e["pid"]: e["args"]["name"] for e in events if e.get("name") == "process_name"}
    tracks, rows = collections.defaultdict(list), collections.defaultdict(list)
    for event in (each for each in events if each["ph"] != "M"):
        tracks[names[event["pid"]]].append(event)
        rows[event["pid"], event["tid"]].append(event)
    for row in rows.values():
        assert re.fullmatch("(BX*E)+", "".join(event["ph"] for event in row))
        begins, ends = ([event["ts"] for event in row if event["ph"] == phase] for phase in "BE")
        assert all(begin < end for begin, end in zip_strict(begins, ends))
        assert sorted(row, key=lambda event: event["ts"]) == row
    return tracks


def test_every_operation_has_each_ranks_arrival_however_it_is_agreed(tmp_path):
    def use():
        for _ in range(20):
            hvd.allreduce(np.ones(3, np.float32), name='small "one"')
            hvd.broadcast(np.ones(5000), 1, name="large")
        for handle in [hvd.allgather_async(np.ones((1, 2), np.int8)) for _ in range(20)]:
            hvd.synchronize(handle)
        if hvd.rank() < 2:
            [hvd.send, hvd.recv][hvd.rank()](np.ones(1), 1 - hvd.rank(), "x")

    with Job(3, HOROVOD_TIMELINE=tmp_path / "t.json") as job:
        job.run(use)
        assert job.finish() == 0
    tracks = tracks_of(tmp_path / "t.json")
    for name, kind, dtype, shape in (
        ('allreduce.small "one"', "ALLREDUCE", "float32", "[3]"),
        ("broadcast.large", "BROADCAST", "float64", "[5000]"),
        ("allgather.noname", "ALLGATHER", "int8", "[1, 2]"),
    ):
        seen = collections.Counter(event.get("name") for event in tracks[name])
        assert seen == {f"NEGOTIATE_{kind}": 20, kind: 20, "0": 20, "1": 20, "2": 20, None: 40}
        assert tracks[name][-1]["args"] == {"dtype": dtype, "shape": shape, "tensors": 1}
    sent = {event.get("name") for event in tracks['send/recv "x" from rank 0 to rank 1']}
    assert sent == {"NEGOTIATE_SEND_RECV", "0", "1", "SEND_RECV", None}


def test_a_timeline_is_started_switched_and_stopped(shared_job, tmp_path):
    def use():
        for name in ("empty", "first", "second"):
            hvd.start_timeline(tmp_path / name)
            if name != "empty":
                hvd.allreduce(1, name=name)
        if hvd.rank() == 0:
            raised(hvd.HorovodInternalError, hvd.start_timeline, "/nowhere/t", match="/nowhere/t")
            raised(ValueError, hvd.report, match="pass --report")
        hvd.allreduce(1, name="kept")
        hvd.stop_timeline()
        hvd.allreduce(1, name="after")

    shared_job(use)
    found = {file.name: set(tracks_of(file)) for file in tmp_path.iterdir()}
    assert found == {
        "empty": set(),
        "first": {"allreduce.first"},
        "second": {"allreduce.second", "allreduce.kept"},
    }
    raised(ValueError, hvd.start_timeline, "before init")


def test_a_timeline_outlives_a_later_init_a_full_disk_and_a_kill(tmp_path):
    def fill_the_disk():
        hvd.allreduce(1, name="first job")
        hvd.shutdown()
        hvd.init()
        hvd.allreduce(1, name="second job")
        hvd.start_timeline(tmp_path / "full")
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        for _ in range(100):
            hvd.allreduce(1, name="too much")
        hvd.start_timeline(tmp_path / "killed")
        hvd.allreduce(1, name="last words")

    with Job(2, ROUNDEL_TIMELINE=tmp_path / "t") as job:
        job.run(fill_the_disk)
        wait_until(lambda: "dtype" in (tmp_path / "killed").read_text())
        wait_until(lambda: "the timeline ends here" in job.output)
        job.signal(0, signal.SIGKILL)
    found = {
        file.name: set(tracks_of(file)) - {"allreduce.too much"} for file in tmp_path.iterdir()
    }
    assert found == {
        "t": {"allreduce.first job"},
        "t.1": {"allreduce.second job"},
        "full": set(),
        "killed": {"allreduce.last words"},
    }


@pytest.mark.parametrize("tensors", [1, 30])
def test_the_report_names_a_rank_that_sleeps_and_for_how_long(tensors):
    def use():
        """Returns the report, and for how long this rank has really been behind the others."""
        starts = []
        early = hvd.recv_async(np.ones(0), 0, "end") if hvd.rank() == 1 else None
        for _ in range(8):
            time.sleep(0.05 if hvd.rank() == 2 else 0)
            starts.append(time.monotonic())
            arrays = [np.ones(256, np.float32) for _ in range(tensors)]
            for handle in [hvd.allreduce_async_(a, name=f"w{i}") for i, a in enumerate(arrays)]:
                hvd.synchronize(handle)
        report = hvd.report()
        if hvd.rank() < 2:
            hvd.synchronize(early or hvd.send_async(np.ones(0), 1, "end"))
        if hvd.rank() == 0:
            assert hvd.report()["ranks"] == report["ranks"]
        return report, starts

    with Job(4, launcher=["roundelrun", "--report"]) as job:
        reports, starts = zip_strict(*job.run(use))
        assert job.finish() == 0
        table = job.output.partition("Roundel's report: ")[2].splitlines()
    report, starts = reports[0], np.array(starts)
    assert reports[1:] == (None, None, None)
    assert (report["calls"], report["bytes"]) == (8 * tensors, 8 * 1024 * tensors)
    assert {each["name"] for each in report["tensors"]} == {f"w{i}" for i in range(tensors)}
    late = [each["late_seconds"] for each in report["ranks"]]
    behind = np.maximum(starts[2] - starts[[0, 1, 3]].max(axis=0), 0).sum()
    # Wide, for a busy machine. Counting each tensor's wait would be 30 times too much.
    assert behind / 3 < late[2] == max(late) < 3 * behind
    assert late[2] / 16 < report["ranks"][2]["typical_late_seconds"] < late[2]
    assert np.argmax(report["ranks"][1]["waiting_seconds_by_rank"]) == 2
    assert "rank 2" in table[2].partition("   ")[0]
