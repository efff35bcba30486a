"""The oldest release of each framework that Roundel works with."""

import importlib
import re

_OLDEST = {
    "jax": ("JAX", (0, 9)),
    "keras": ("Keras", (2, 15)),
    "optax": ("Optax", (0, 2)),
    "pyspark": ("PySpark", (3, 1)),
    "ray": ("Ray", (2, 3)),
    "tensorflow": ("TensorFlow", (2, 15)),
    "tf_keras": ("Keras", (2, 15)),
    "torch": ("PyTorch", (2, 1)),
}


def release_of(version: str) -> tuple[int, ...]:
    """Returns the major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require(package: str) -> None:
    """Imports a framework, and raises `ImportError` if it is too old.

    Call it before importing anything from the framework, which an old release may lack.
    """
    name, oldest = _OLDEST[package]
    version = importlib.import_module(package).__version__
    if release_of(version) < oldest:
        raise ImportError(
            f"Roundel needs {name} {oldest[0]}.{oldest[1]} or later, not {version}", name=package
        )
