from roundel import ray as _ray


class RayHostDiscovery(_ray.RayHostDiscovery):
    """In this module, Horovod gives the arguments other names."""

    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: float = 1
    ) -> None:
        super().__init__(use_gpu, cpus_per_worker, gpus_per_worker)
