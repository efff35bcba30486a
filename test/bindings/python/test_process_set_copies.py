"""Process sets, and layers that hold them, after a copy or a pickle."""

import copy
import copyreg
import io
import pickle
import warnings

import pytest
import torch

import roundel.torch as hvd
from jobs import raised


def pickled_as_in_release_0_2(value, ranks, set_id):
    """Pickles every process set as a plain object, with its id, in a job that had `ranks`."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, each):
            if not isinstance(each, hvd.ProcessSet):
                return NotImplemented
            state = {"mpi_comm": None, "ranks": ranks, "process_set_id": set_id}
            return copyreg.__newobj__, (hvd.ProcessSet,), state

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def assert_normalises_over(layer, ranks):
    batches = torch.arange(24.0).view(3, 4, 2).square()
    expected = torch.nn.BatchNorm1d(2)(batches[ranks].flatten(0, 1)).view(-1, 4, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(layer(batches[hvd.rank()]), expected[ranks.index(hvd.rank())])


def test_a_layer_from_before_init_or_from_another_job_uses_all_ranks(shared_job):
    layer = hvd.SyncBatchNorm(2)  # This process has not called init().
    layers = [
        pickle.dumps(layer),
        pickle.dumps(copy.deepcopy(layer)),
        *(pickled_as_in_release_0_2(layer, list(range(size)), 0) for size in (0, 1, 2, 8)),
    ]

    def use():
        for loaded in map(pickle.loads, layers):
            for each in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
                assert_normalises_over(each, [0, 1, 2])
            assert (loaded.process_set.size(), loaded.process_set.rank()) == (3, hvd.rank())

    shared_job(use, size=3)


def test_a_copied_subset_stands_for_the_set_with_its_ranks(shared_job):
    def use():
        pair = hvd.ProcessSet([0, 2])
        layer = hvd.SyncBatchNorm(2, process_set=pair)
        copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
        raised(ValueError, copies[1], torch.ones(2, 2), match="is not registered")
        other = hvd.add_process_set([0, 1])
        hvd.add_process_set(pair)
        copies.append(pickle.loads(pickle.dumps(layer)))
        if pair.included():
            old = pickled_as_in_release_0_2(layer, [0, 2], other.process_set_id)
            copies.append(pickle.loads(old))
        for each in copies:
            assert_normalises_over(each, [0, 2] if pair.included() else [1])

        # Rank 1 may have had a set of its own, which a file of rank 0 knows nothing of.
        from_member = hvd.broadcast_object(layer, 0)
        if hvd.rank() == 1:
            with pytest.warns(RuntimeWarning, match="Rank 1 is not a member"):
                from_member(torch.ones(2, 2))

        assert hvd.remove_process_set(from_member.process_set)
        assert hvd.remove_process_set(other)
        assert (pair.process_set_id, from_member.process_set.process_set_id) == (None, None)
        of_larger_job = pickle.loads(pickled_as_in_release_0_2(layer, [4, 5], 1))
        raised(ValueError, of_larger_job, torch.ones(2, 2), match="is not registered")

    shared_job(use, size=3)
