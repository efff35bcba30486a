import os

import pytest

from cluster import Cluster, unavailable_reason


def new_cluster(count=3):
    if (reason := unavailable_reason()) is not None:
        (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)(reason)
    return Cluster(count)


@pytest.fixture(scope="session")
def cluster():
    with new_cluster() as hosts:
        yield hosts


@pytest.fixture
def own_cluster():
    """A cluster that is not shared, for a test that damages it."""
    with new_cluster() as hosts:
        yield hosts


@pytest.fixture
def own_large_cluster():
    with new_cluster(5) as hosts:
        yield hosts


@pytest.fixture(params=["--mpi", "--gloo"])
def network(request):
    return request.param
