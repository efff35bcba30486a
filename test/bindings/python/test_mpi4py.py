import threading

import pytest

import roundel.numpy as hvd
from jobs import Job, raised

TWO_HOSTS = ["roundelrun", "--mpi", "-H", "127.0.0.2:2,127.0.0.3:2"]


def total():
    return hvd.allreduce(hvd.rank() + 1, op=hvd.Sum)


@pytest.mark.parametrize("launcher", [["roundelrun", "--mpi"], TWO_HOSTS])
def test_communicators_make_jobs_and_sets(launcher):
    def use():
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        half = world.Split(world.rank % 2, -world.rank)
        hvd.init(comm=half)
        assert (hvd.rank(), hvd.size(), total()) == (half.rank, 2, 3)
        assert hvd.allgather_object(world.rank) == half.allgather(world.rank)
        hvd.barrier()
        hvd.shutdown()

        own_half, everyone = hvd.ProcessSet(half), hvd.ProcessSet(world)
        raised(NotImplementedError, hvd.init, process_sets=[own_half])
        hvd.init(comm=world, process_sets=[own_half, everyone])
        raised(NotImplementedError, hvd.add_process_set, hvd.ProcessSet(half))
        assert (own_half.process_set_id, everyone.process_set_id) == (1 + world.rank % 2, 0)
        of_half = hvd.allreduce(world.rank, op=hvd.Sum, process_set=own_half)
        hvd.barrier()
        hvd.shutdown()
        return of_half, world.allreduce(1), MPI.Is_finalized()

    with Job(4, "auto", launcher=launcher, init=False) as job:
        assert job.run(use) == [(2, 4, False), (4, 4, False)] * 2
        # The job would fail if Roundel finalized MPI before mpi4py does.
        assert job.finish() == 0
        assert "<stderr>" not in job.output


def test_mpi4py_may_come_after_init():
    def use():
        from mpi4py import MPI

        return MPI.COMM_WORLD.allreduce(1), total()

    with Job(2, "mpi") as job:
        assert job.run(use) == [(2, 3)] * 2
        assert job.finish() == 0


def test_a_list_of_ranks_makes_a_job(transport):
    with Job(3, transport, init=False) as job:
        job.run(lambda: raised(ValueError, hvd.init, [2, 0], match="include this one"), ranks=[1])
        job.start(lambda: hvd.init([1]), ranks=[1])
        assert job.run(lambda: hvd.init([2, 0]) or (hvd.rank(), total()), ranks=[0, 2]) == [
            (1, 3),
            (0, 3),
        ]


def test_mpi4py_without_an_mpi_launcher_is_reported():
    def use():
        from mpi4py import MPI

        raised(ValueError, hvd.init, MPI.COMM_WORLD, match="roundelrun --mpi")
        with pytest.warns(RuntimeWarning, match="roundelrun --mpi"):
            hvd.init()
        return total()

    with Job(2, init=False) as job:
        assert job.run(use) == [3, 3]


def test_mpi_is_left_to_the_main_thread_if_the_program_says_so():
    def use():
        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI

        seen = []

        def start():
            hvd.init()
            seen.append((total(), hvd.mpi_enabled()))
            hvd.barrier()
            hvd.shutdown()

        start()
        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        return seen, MPI.COMM_WORLD.allreduce(1)

    with Job(4, "auto", launcher=TWO_HOSTS, init=False) as job:
        assert job.run(use) == [([(10, True), (10, False)], 4)] * 4
        assert job.finish() == 0
    assert "has initialised MPI with less than MPI_THREAD_MULTIPLE" in job.output
    assert "has initialised MPI for use by another thread only" in job.output
