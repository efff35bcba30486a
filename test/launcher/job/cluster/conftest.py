import os

import pytest

from cluster import Cluster, unavailable_reason


@pytest.fixture(scope="session")
def new_cluster():
    if (reason := unavailable_reason()) is not None:
        (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)(reason)
    return Cluster


@pytest.fixture(scope="session")
def cluster(new_cluster):
    with new_cluster(3) as hosts:
        yield hosts


@pytest.fixture
def own_cluster(new_cluster):
    """A cluster that is not shared, for a test that damages it."""
    with new_cluster(3) as hosts:
        yield hosts


@pytest.fixture
def own_large_cluster(new_cluster):
    with new_cluster(5) as hosts:
        yield hosts


@pytest.fixture(params=["--mpi", "--gloo"])
def network(request):
    return request.param
