import re

import pytest

from jobs import TRANSPORTS, Job


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("long_except")
        if marker and not re.search(marker.args[0], item.callspec.id):
            item.add_marker("long")


@pytest.fixture(scope="session")
def shared_job():
    """Runs a function on all ranks of a job that tests share, to save its start."""
    started = {}

    def run(function, *arguments, size=2, transport="shm", **variables):
        key = (size, transport, *variables.items())
        if key not in started:
            started[key] = Job(size, transport, **variables)
        try:
            return started[key].run(function, *arguments)
        except BaseException:
            with started.pop(key):
                raise

    yield run
    for job in started.values():
        job.dismiss()
    for job in started.values():
        with job:
            assert job.finish() == 0
