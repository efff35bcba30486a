"""A framework that is too old. Each is a package that has nothing but its version."""

import importlib.util
import sys

import pytest

from jobs import environment, run

KERAS_ON_JAX = """__version__ = "3.4.1"
class backend:
    backend = lambda: "jax"
"""


def last_error(program, folder, **variables):
    env = environment(PYTHONPATH=folder, **variables)
    return run(sys.executable, "-c", program, env=env, check=False).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("program", "package", "version", "needed"),
    [
        ("import roundel.torch", "torch", "2.0.1+cu118", "PyTorch 2.1"),
        ("import horovod.torch.elastic", "torch", "1.13.0a0", "PyTorch 2.1"),
        ("import roundel.tensorflow", "tensorflow", "2.14.1", "TensorFlow 2.15"),
        ("import horovod.tensorflow.keras", "tensorflow", "2.9.0-rc1", "TensorFlow 2.15"),
        ("import roundel.keras", "keras", "2.14.0", "Keras 2.15"),
        ("import roundel.jax", "jax", "0.8.2", "JAX 0.9"),
        ("import roundel.jax as hvd; hvd.DistributedOptimizer(0)", "optax", "0.1.9", "Optax 0.2"),
        ("import horovod.ray", "ray", "2.2.0", "Ray 2.3"),
        ("import horovod.spark; horovod.spark.run(print)", "pyspark", "3.0.3", "PySpark 3.1"),
    ],
)
def test_the_message_has_the_version_needed(program, package, version, needed, tmp_path):
    if package == "optax" and not importlib.util.find_spec("jax"):
        pytest.skip("it needs JAX")
    (tmp_path / f"{package}.py").write_text(f'__version__ = "{version}"')
    error = last_error(program, tmp_path)
    assert error == f"ImportError: Roundel needs {needed} or later, not {version}"


def test_so_it_has_for_the_legacy_keras_and_for_a_back_end_of_keras(tmp_path):
    (tmp_path / "tf_keras.py").write_text('__version__ = "2.14.1"')
    (tmp_path / "keras.py").write_text(KERAS_ON_JAX)
    (tmp_path / "jax.py").write_text('__version__ = "0.4.30"')
    legacy = last_error("import roundel.keras", tmp_path, TF_USE_LEGACY_KERAS=1)
    assert legacy.endswith("needs Keras 2.15 or later, not 2.14.1")
    assert last_error("import roundel.keras", tmp_path).endswith("JAX 0.9 or later, not 0.4.30")
