"""RayExecutor on a real Ray cluster of two nodes, each with two CPUs and two pretended GPUs."""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import on_workers
from jobs import environment, raised, wait_until
from on_workers import describe_rank, error_of, fail_on_last_rank
from roundel.ray import RayExecutor

ENV = environment(RAY_ADDRESS="10.1.0.1:6379", RAY_USAGE_STATS_ENABLED=0, RAY_TMPDIR="/run")
ENV |= {"HOME": "/run", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
SETTINGS = RayExecutor.create_settings(timeout_s=120)


def start_node(cluster, number):
    head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
    flags = head if number == 1 else [f"--address={ENV['RAY_ADDRESS']}"]
    flags += [f"--node-ip-address=10.1.0.{number}", "--num-cpus=2", "--num-gpus=2"]
    command = [*cluster.on(f"node{number}"), "ray", "start", "--object-store-memory=100000000"]
    with (cluster.folder / "ray.log").open("a") as log:
        done = subprocess.run([*command, *flags], env=ENV, stdout=log, stderr=log)
    assert done.returncode == 0, (cluster.folder / "ray.log").read_text()


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster(2) as hosts:
        for number in (1, 2):
            start_node(hosts, number)
        yield hosts


def with_ray(function):
    """Also checks that the function leaves no actor and no reservation behind."""

    def driver():
        import ray

        ray.init(_node_ip_address="10.1.0.1")
        result = function()
        deadline = time.monotonic() + 100
        while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"] or any(
            each["State"] != "DEAD" for each in ray._private.state.actors().values()
        ):
            assert time.monotonic() < deadline, ray.available_resources()
            time.sleep(0.1)
        return result

    return driver


@pytest.fixture
def on_ray(cluster, drive):
    return lambda function: drive(cluster, with_ray(function), ENV)[0]


@contextlib.contextmanager
def started(settings=SETTINGS, **options):
    executor = RayExecutor(settings, **options)
    executor.start()
    yield executor
    executor.shutdown()


def check_own_gpu(variable):
    import ray

    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    assert [visible[int(os.environ[variable])]] == [str(each) for each in ray.get_gpu_ids()]


def test_training_on_two_nodes_equals_one_process(on_ray):
    def driver():
        import horovod.ray

        settings = horovod.ray.RayExecutor.create_settings(timeout_s=120)
        with started(settings, num_hosts=2, num_workers_per_host=2, use_gpu=True) as executor:
            executor.run(check_own_gpu, ["HOROVOD_LOCAL_RANK"])
            return executor.run(describe_rank), executor.run(on_workers.train)

    ranks, weights = on_ray(driver)
    assert [(*each[:2], each[4]) for each in ranks] == [(rank, rank % 2, 6) for rank in range(4)]
    assert ranks[0][2:4] == ranks[1][2:4]
    assert {ranks[0][2], ranks[2][2]} == {"node1", "node2"}
    assert all(sorted(each[3].split(",")) == ["0", "1"] for each in ranks)
    assert weights == [pytest.approx(on_workers.alone(), abs=1e-12)] * 4


def test_executables_futures_callbacks_and_a_second_start(on_ray):
    class Counter:
        def __init__(self, first, step):
            self.value = first + step * int(os.environ["HOROVOD_RANK"]) + int(os.environ["EXTRA"])

    def log_and_add(counter):
        from horovod.ray import ray_logger

        ray_logger.log({"value": counter.value})
        counter.value += 1
        return counter.value

    def driver():
        import ray

        executor, logged = RayExecutor(SETTINGS, num_workers=2), []
        executor.start(Counter, [100], {"step": 10}, {"EXTRA": 1000})
        assert executor.execute(log_and_add, [logged.append]) == [1101, 1111]
        assert sorted(each["value"] for each in logged) == [1100, 1110]
        assert executor.execute_single(log_and_add) == 1102
        assert ray.get(executor.run_remote(pow, [2], {"exp": 3})) == [8, 8]
        assert "running already" in error_of(executor.start)
        executor.shutdown()
        assert "call start() first" in error_of(executor.run, int)
        executor.start()
        assert [each[4] for each in executor.run(describe_rank)] == [1, 1]
        executor.shutdown()

    on_ray(driver)


def test_the_chosen_network_carries_roundel_and_torch_distributed(cluster, on_ray):
    def reduce():
        import torch.distributed as dist
        from torch import ones

        dist.init_process_group("roundel")
        dist.all_reduce(values := ones(1 << 22))
        dist.destroy_process_group()
        return values.mean().item()

    def driver():
        with started(RayExecutor.create_settings(120, nics={"ib0"}), num_hosts=2) as executor:
            return executor.run(reduce)

    before = cluster.bytes_sent("node2", "ib0")
    assert on_ray(driver) == [2, 2]
    assert cluster.bytes_sent("node2", "ib0") - before > 1 << 24


def test_workers_use_the_callers_placement_group(on_ray):
    def trial():
        totals = []
        for shape in ({"num_workers": 3}, {"num_hosts": 1, "num_workers_per_host": 2}):
            with started(**shape) as executor:
                totals += [each[4] for each in executor.run(describe_rank)]
        return totals

    def driver():
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # It takes the whole cluster, so a group of the executor's own would not fit.
        group = ray.util.placement_group([{"CPU": 1}] * 4)
        strategy = PlacementGroupSchedulingStrategy(group, 0)
        totals = ray.get(ray.remote(scheduling_strategy=strategy)(trial).remote())
        ray.util.remove_placement_group(group)
        return totals

    assert on_ray(driver) == [3, 3, 3, 1, 1]


def test_a_failure_names_its_rank_and_stops_the_others(on_ray):
    def driver():
        import ray

        errors = []
        for how in ("raise", "kill"):
            with started(num_workers=3) as executor:
                errors.append(error_of(executor.run, fail_on_last_rank, [how]))
                assert "call start() first" in error_of(executor.run, int)
        with started(num_workers=2) as executor:
            futures = executor.run_remote(fail_on_last_rank, ["raise"])
            return errors + [error_of(ray.get, future) for future in futures]

    error, loss, survivor, culprit = on_ray(driver)
    assert re.match(r"RuntimeError: rank 2 \(node.\) raised KeyError: 'no such column'", error)
    assert re.match(r"RuntimeError: rank 2 \(node.\) was lost: ", loss)
    assert re.search("PeerError: .*rank 1", survivor)
    assert re.search(r"(?s)rank 1 \(node.\).*KeyError", culprit)


def test_a_job_that_does_not_fit_says_what_the_cluster_has(on_ray):
    def driver():
        fixed = RayExecutor(RayExecutor.create_settings(placement_group_timeout_s=1), num_hosts=3)
        with started(min_workers=2, cpus_per_worker=3, elastic_timeout=1) as elastic:
            return error_of(fixed.start), error_of(elastic.run, int)

    fixed, elastic = on_ray(driver)
    assert re.match(r"TimeoutError: Ray has not placed 3 workers .*'CPU': 4.0", fixed)
    assert re.match(r"TimeoutError: min_workers is 2, but Ray has placed only 0", elastic)


def train_elastically(pause):
    """Calls `pause(state)` before each step. Returns the weights, and the size in each step."""
    import horovod.torch as hvd

    hvd.init()
    model, optimizer = on_workers.model_and_optimizer()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    @hvd.elastic.run
    def loop(state):
        while len(state.sizes) < on_workers.STEPS:
            pause(state)
            on_workers.take_step(model, optimizer, len(state.sizes), hvd.rank(), hvd.size())
            state.sizes.append(hvd.size())
            state.commit()

    loop(state := hvd.elastic.TorchState(model, optimizer, sizes=[]))
    return on_workers.weights_of(model), state.sizes


def test_an_elastic_job_gains_a_node_and_outlives_its_loss(new_cluster, drive):
    with new_cluster(2) as cluster, ThreadPoolExecutor() as pool:
        folder = cluster.folder

        def pause(state):
            import horovod.torch as hvd

            check_own_gpu("ROUNDEL_SLOT")
            step = len(state.sizes)
            while step == 10 and hvd.size() < 4:
                (folder / "waiting").touch()
                time.sleep(0.1)
                state.check_host_updates()
            if step == 20 and socket.gethostname() == "node2":
                (folder / "ready").touch()
                time.sleep(1000)

        def driver():
            with started(min_workers=2, max_workers=4, use_gpu=True) as executor:
                return executor.run(train_elastically, [pause])

        start_node(cluster, 1)
        job = pool.submit(drive, cluster, with_ray(driver), ENV)
        wait_until(lambda: (folder / "waiting").exists() or job.done())
        start_node(cluster, 2)
        wait_until(lambda: (folder / "ready").exists() or job.done())
        cluster.kill("node2")
        results, output = job.result()
    assert len(results) == 2
    for weights, sizes in results:
        assert weights == pytest.approx(on_workers.alone(), abs=1e-12)
        assert sizes == [2] * 10 + [4] * 10 + [2] * 10
    assert "node2 gets no new workers" in output


def test_an_elastic_job_replaces_a_failed_worker_after_the_cooldown(on_ray):
    def count():
        import roundel.numpy as hvd
        from roundel.common import elastic

        hvd.init()

        @elastic.run
        def loop(state):
            state.commit()
            if os.environ["ROUNDEL_WORKER"] == "0":
                raise KeyError("no such column")
            hvd.barrier()
            return hvd.size(), int(os.environ["ROUNDEL_WORKER"])

        return loop(elastic.ObjectState())

    def driver():
        with started(min_workers=2, max_workers=2, cooldown_range=[1, 2]) as executor:
            replaced = executor.run(count)
        with started(min_workers=1, max_workers=2, reset_limit=0) as executor:
            return replaced, error_of(executor.run, count), error_of(executor.run, int, ["x"])

    replaced, limited, early = on_ray(driver)
    assert sorted(replaced) == [(2, 1), (2, 2)]
    assert re.search(r"reset_limit of 0. Last, worker 0 \(rank 0 on node.\) raised KeyEr", limited)
    assert re.match(r"RuntimeError: worker \d \(node.\) raised ValueError: invalid literal", early)


def test_an_elastic_job_that_always_fails_before_init_ends_despite_a_cooldown(on_ray):
    def driver():
        with started(min_workers=1, max_workers=1, cooldown_range=[0.1, 0.1]) as executor:
            return error_of(executor.run, int, ["x"])

    assert re.match(r"RuntimeError: worker 0 \(node.\) raised ValueError", on_ray(driver))


def test_what_cannot_be_unpickled_is_named(on_ray):
    class Unreadable:
        def __reduce__(self):
            return __import__, ("absent_module",)

    def driver():
        errors = []
        for shape in ({"num_workers": 1}, {"min_workers": 1, "max_workers": 1}):
            for call in ([id, [Unreadable()]], [Unreadable]):
                with started(**shape) as executor:
                    errors.append(error_of(executor.run, *call))
        return errors

    whats = ["failed", "returned a result that the driver cannot read"] * 2
    for error, what in zip(on_ray(driver), whats):
        assert re.search(rf"0 \(node.\) {what}: ModuleNotFoundError.*absent_module", error), error


def test_an_elastic_job_asks_only_for_what_is_free(on_ray):
    """An autoscaler would add a node for each request that waits, without end."""

    def count_actors():
        import ray

        describe_rank()
        return sum(each["State"] != "DEAD" for each in ray._private.state.actors().values())

    def driver():
        import ray

        group = ray.util.placement_group([{"CPU": 1}])
        ray.get(group.ready())
        with started(min_workers=1) as executor:
            counts = executor.run(count_actors)
        with started(min_workers=2, max_workers=2) as executor:
            without_init = executor.run(abs, [-7])
        ray.util.remove_placement_group(group)
        return counts, without_init

    counts, without_init = on_ray(driver)
    assert (len(counts), max(counts)) == (3, 3)
    assert without_init == [7, 7]


def test_a_discovery_of_the_users_moves_the_job_to_another_node(on_ray):
    def pause(state):
        import horovod.torch as hvd
        from horovod.ray import ray_logger

        step = len(state.sizes)
        assert os.environ["WORD"] == "given"
        if step < 10:
            assert socket.gethostname() == "node2"
        while (step == 10 and hvd.size() < 3) or (step == 20 and hvd.size() > 2):
            ray_logger.log(step)
            time.sleep(0.1)
            state.check_host_updates()

    def driver():
        from horovod.ray.elastic import ElasticRayExecutor, RayHostDiscovery

        class Moving(RayHostDiscovery):
            step, has_failed = 0, False

            def find_available_hosts_and_slots(self):
                slots = super().find_available_hosts_and_slots()
                assert slots == {"10.1.0.1": 2, "10.1.0.2": 2}
                if self.step == 10 and not self.has_failed:
                    self.has_failed = True
                    raise OSError("the cloud is busy")
                lists = {0: {"node2": 1, "absent": 1}, 10: slots | {"10.1.0.2": 1}}
                return lists.get(self.step, {"10.1.0.1": 2})

        settings = ElasticRayExecutor.create_settings(max_np=3, timeout_s=120, verbose=True)
        executor = ElasticRayExecutor(
            settings, env_vars={"WORD": "given"}, override_discovery=False
        )
        executor.start()
        assert "needs an object in settings.discovery" in error_of(executor.run, int)
        settings.discovery = Moving()
        return executor.run(
            lambda: (socket.gethostname(), *train_elastically(pause)),
            callbacks=[lambda step: setattr(settings.discovery, "step", step)],
        )

    sizes = [1] * 10 + [3] * 10 + [2] * 10
    assert on_ray(driver) == [("node1", pytest.approx(on_workers.alone(), abs=1e-12), sizes)] * 2


def test_an_elastic_job_names_the_ray_that_it_needs(monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.9.3")
    with started(min_workers=1) as executor:
        raised(RuntimeError, executor.run, int, match="needs Ray 2.49 or later, not 2.9.3")


def test_horovods_other_modules_have_the_classes():
    from horovod.ray import elastic_v2, runner

    assert runner.RayExecutor is RayExecutor
    assert elastic_v2.RayHostDiscovery(cpus_per_worker=3).cpus_per_slot == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"num_workers": 2, "min_workers": 1}, "exactly one of"),
        ({"num_workers": 0}, "num_workers must be a whole number above 0"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "needs use_gpu=True"),
        ({"num_workers": 1, "cpus_per_worker": 0}, "cpus_per_worker must be above 0"),
        ({"num_workers": 1, "max_workers": 2}, "needs min_workers"),
        ({"min_workers": 3, "max_workers": 2}, "less than min_workers"),
        ({"min_workers": 1, "cooldown_range": [5, 1]}, "cooldown_range must be"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    raised(ValueError, RayExecutor, SETTINGS, **options, match=message)
