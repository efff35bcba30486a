"""Registers the XLA FFI handlers that run the collectives and the reducer of compiled programs."""

from __future__ import annotations

from ctypes import CDLL, CFUNCTYPE, POINTER, c_char_p, c_int32, c_size_t
from pathlib import Path
from typing import Any

import jax

from roundel import _errors, _native

TARGET = "roundel_collective"
REDUCER_TARGET = "roundel_reducer"

_library = CDLL(str(Path(_native.__file__).with_name("_lib") / "libroundel_jax.so"))
# JAX keeps the handlers for CUDA until it has loaded its plugin, if there is one.
for _target, _platform, _handler in (
    (TARGET, "cpu", _library.roundel_jax_collective_cpu),
    (TARGET, "CUDA", _library.roundel_jax_collective_cuda),
    (REDUCER_TARGET, "cpu", _library.roundel_jax_reducer_cpu),
    (REDUCER_TARGET, "CUDA", _library.roundel_jax_reducer_cuda),
):
    jax.ffi.register_ffi_target(_target, jax.ffi.pycapsule(_handler), platform=_platform)

_FailureCallback = CFUNCTYPE(None, c_int32, c_char_p, c_char_p, POINTER(c_int32), c_size_t)


def to_roundel_error(wrapped: Exception) -> Exception | None:
    """Returns Roundel's exception for a JAX error, or None if the handler did not cause it."""
    found = []

    def on_failure(status: int, message: bytes, name: bytes, ranks: Any, count: int) -> None:
        text, operation = (each.decode(errors="replace") for each in (message, name))
        if text in str(wrapped):
            found.append(_errors.from_status(status, text, operation, tuple(ranks[:count])))

    _library.roundel_jax_latest_failure(_FailureCallback(on_failure))
    return found[0] if found else None
