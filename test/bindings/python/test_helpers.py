"""The helpers whose behaviour depends on Python's version or on the file system."""

import errno
import os

import numpy as np
import pytest

from roundel._compat import zip_strict
from roundel._files import flush


def test_zip_strict_pairs_arrays_without_comparing_them():
    rows = np.eye(2)
    assert [(row.tolist(), name) for row, name in zip_strict(rows, "ab")] == [
        ([1, 0], "a"),
        ([0, 1], "b"),
    ]
    assert list(zip_strict()) == []


@pytest.mark.parametrize("arguments", [("a", "bc"), ("ab", "c"), ("a", "b", "")])
def test_zip_strict_refuses_different_lengths(arguments):
    with pytest.raises(ValueError, match=r"zip\(\) argument"):
        list(zip_strict(*arguments))


def test_flush_tolerates_only_a_directory_that_cannot_be_synced(tmp_path, monkeypatch):
    def fail_with(code):
        def fsync(descriptor):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, "fsync", fsync)

    (file := tmp_path / "file").touch()
    fail_with(errno.EINVAL)
    flush(tmp_path)
    with pytest.raises(OSError, match="Invalid argument"):
        flush(tmp_path, file)
    fail_with(errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        flush(tmp_path)
