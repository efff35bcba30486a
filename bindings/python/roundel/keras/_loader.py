"""Imports the Keras that the program uses, and Roundel's module for its backend."""

import importlib
import os
from typing import Any

from roundel._versions import require

# TensorFlow's variable that makes `tf.keras` Keras 2 even if Keras 3 is installed.
_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
_PACKAGE = "tf_keras" if _LEGACY else "keras"

require(_PACKAGE)
keras: Any = importlib.import_module(_PACKAGE)
is_keras_2 = not hasattr(keras, "ops")

_name = keras.backend.backend()
if _name not in ("jax", "tensorflow", "torch"):
    raise ImportError(f"roundel.keras needs the jax, tensorflow or torch back end, not {_name}")
require(_name)
# `_on_tensorflow.py` documents the interface.
backend: Any = importlib.import_module(f"roundel.keras._on_{_name}")
