"""Long messages on a link that takes longer than the peer timeout to carry them."""

import roundel.numpy as hvd
from jobs import Job


def test_heartbeats_overtake_a_value_of_the_store(own_cluster):
    size = 5_000_000
    # One connection and no lost packets, because TCP may starve one of several for seconds.
    own_cluster.shell("node1", "tc qdisc add dev eth1 root tbf rate 8mbit burst 32k limit 4m")

    def share():
        if hvd.rank() == 0:
            hvd.store.set("large", b"x" * size)
        length = len(hvd.store.get("large"))
        hvd.barrier()
        return length

    launcher = [*own_cluster.roundelrun(), "--gloo", "-H", "node1,node2"]
    with Job(2, "auto", launcher=launcher, ROUNDEL_PEER_TIMEOUT=3) as job:
        assert job.run(share) == [size] * 2
