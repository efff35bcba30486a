from typing import NoReturn

from horovod.spark import task as task
from roundel.spark import run as run


def run_elastic(*_args: object, **_kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "Roundel has no elastic jobs on Spark. horovod.spark.run runs the same function with a "
        "fixed number of ranks, and Ray or roundelrun can run it as an elastic job"
    )
