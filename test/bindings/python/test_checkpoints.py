import errno
import os
import resource
import signal
import sys
import types

import pytest
import torch

import roundel.torch as hvd
from jobs import Job, raised, run
from training import batches, network, plain_step, weights


def test_all_ranks_resume_from_a_file_that_only_the_root_sees(shared_job, tmp_path):
    def make(seed):
        model = network(seed)
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(state):
        plain_step(state["model"], state["optimizer"], *next(batches(1)))
        state["scheduler"].step()
        return weights(state["model"])

    def use():
        path = tmp_path / str(hvd.rank()) / "new/checkpoint.pt"
        first, second = make(0), make(hvd.rank() + 1)
        assert hvd.load_checkpoint(path, root_rank=1, **first) is None
        train(first)
        hvd.save_checkpoint(path, root_rank=1, step=1, position={"epoch": 0}, **first)
        rest = hvd.load_checkpoint(path, root_rank=1, **second)
        assert rest == {"step": 1, "position": {"epoch": 0}}
        assert torch.equal(train(first), train(second))

    shared_job(use)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["checkpoint.pt"]
    program = """if True:
        import sys, torch
        sys.modules["roundel"] = None
        saved = torch.load(sys.argv[1], weights_only=True)
        torch.optim.Adam(saved["model"].values()).load_state_dict(saved["optimizer"])
        print(*saved, saved["format_version"])
    """
    done = run(sys.executable, "-c", program, tmp_path / "1/new/checkpoint.pt")
    assert done.stdout == "format_version step position model optimizer scheduler 1\n"


def test_a_save_that_fails_raises_everywhere_and_keeps_the_last_one(shared_job, tmp_path):
    def use():
        path = tmp_path / "checkpoint.pt"
        hvd.save_checkpoint(path, step=1)
        odd = types.SimpleNamespace()
        raised(ValueError, hvd.save_checkpoint, path, step=2, args=odd, match="args would not load")
        raised(RuntimeError, hvd.save_checkpoint, path, step=lambda: 2, match="rank 0 cannot save")
        if hvd.rank() == 0:
            (tmp_path / ".checkpoint.pt.partial").symlink_to("/dev/full")
        error = raised(OSError, hvd.save_checkpoint, path, big=torch.ones(10**6), match="No space")
        assert error.errno == errno.ENOSPC
        return hvd.load_checkpoint(path)

    assert shared_job(use) == [{"step": 1}] * 2
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint.pt"]


def test_a_kill_in_the_middle_of_a_save_keeps_the_last_one(shared_job, tmp_path):
    path = tmp_path / "checkpoint.pt"

    def die_while_writing():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        return raised(hvd.PeerError, hvd.save_checkpoint, path, big=torch.ones(10**6)).ranks

    shared_job(lambda: hvd.save_checkpoint(path, step=1))
    with Job(2) as job:
        job.start(die_while_writing)
        assert job.results([1]) == [[0]]
    assert (tmp_path / ".checkpoint.pt.partial").stat().st_size == 10**6
    assert shared_job(lambda: hvd.load_checkpoint(path)) == [{"step": 1}] * 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is damaged"),
        (b"PK\x03\x04 cut short", "it is damaged"),
        ({"model": {}}, "save_checkpoint has not written it"),
        ({"format_version": 2}, "it has format 2"),
        ({"format_version": 1, "net": {}}, "it has no model, only net"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_on_all_ranks(shared_job, tmp_path, content, words):
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    shared_job(lambda: raised(ValueError, hvd.load_checkpoint, path, model=network(0), match=words))


def test_a_flipped_bit_or_a_zeroed_block_is_refused_unless_it_changes_nothing(shared_job, tmp_path):
    def use():
        path, values = tmp_path / "checkpoint.pt", torch.arange(1.0, 41)
        hvd.save_checkpoint(path, values=values, step=7)
        whole = path.read_bytes()
        # In one place, this bit is the flag that marks an entry as a directory.
        flips = [(at, bytes([whole[at] ^ 0x10])) for at in range(len(whole))]
        blocks = [(at, bytes(16)) for at in range(0, len(whole) - 16, 16)]
        refused = 0
        for at, damage in flips + blocks:
            path.write_bytes(whole[:at] + damage + whole[at + len(damage) :])
            try:
                loaded = hvd.load_checkpoint(path)
            except ValueError:
                refused += 1
            else:
                assert (loaded["values"].tolist(), loaded["step"]) == (values.tolist(), 7), at
        return refused

    assert shared_job(use, size=1)[0] > 500


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="PyTorch is old")
def test_a_file_that_was_saved_without_checksums_loads(shared_job, tmp_path):
    def use():
        torch.serialization.set_crc32_options(False)
        hvd.save_checkpoint(tmp_path / "checkpoint.pt", step=7)
        torch.serialization.set_crc32_options(True)
        return hvd.load_checkpoint(tmp_path / "checkpoint.pt")

    assert shared_job(use, size=1) == [{"step": 7}]
