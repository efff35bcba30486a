import re

import pytest

from jobs import TRANSPORTS, Job

# They need large packages, which only their parts of `scripts/test` install. Those name the files.
collect_ignore = ["engines", "trainers"]


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("long_except")
        if marker and not re.search(marker.args[0], item.callspec.id):
            item.add_marker("long")


_shared_jobs = {}


@pytest.fixture(scope="session")
def shared_job():
    """Runs a function on all ranks of a job that tests share, to save its start."""

    def run(function, *arguments, size=2, transport="shm", **variables):
        key = (size, transport, *variables.items())
        if key not in _shared_jobs:
            _shared_jobs[key] = Job(size, transport, **variables)
        try:
            return _shared_jobs[key].run(function, *arguments)
        except BaseException:
            with _shared_jobs.pop(key):
                raise

    yield run
    _end_shared_jobs()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """The jobs that have loaded frameworks hold gigabytes, which later tests need."""
    if nextitem and {"bindings", "cuda"} & ({*item.path.parts} - {*nextitem.path.parts}):
        _end_shared_jobs()


def _end_shared_jobs():
    for job in _shared_jobs.values():
        job.dismiss()
    while _shared_jobs:
        with _shared_jobs.popitem()[1] as job:
            assert job.finish() == 0
