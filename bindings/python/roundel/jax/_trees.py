"""Flattens a pytree into arrays that the runtime supports, and rebuilds it from the results."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from roundel._compat import zip_strict
from roundel._native import DTYPE_NAMES
from roundel.common.exceptions import MismatchError

_DTYPES = frozenset(map(jnp.dtype, DTYPE_NAMES))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def arrays_of(tree: Any, *, needs_rows: bool = False, takes_keys: bool = False) -> list[Any]:
    """Returns the validated leaves. With `takes_keys`, a random key becomes its raw data."""
    pairs = jax.tree.leaves_with_path(tree)
    return [_as_array(path, leaf, needs_rows, takes_keys) for path, leaf in pairs]


def map_as_group(operation: Callable[[list[Any]], list[Any]], tree: Any, **options: bool) -> Any:
    """Like `jax.tree.map`, but with one call for all leaves. `options` go to `arrays_of`."""
    leaves, structure = jax.tree.flatten(tree)
    if not leaves:
        return tree
    try:
        results = operation(arrays_of(tree, **options))
    except MismatchError as error:
        error.args = (_with_path(str(error), tree),)
        raise
    return structure.unflatten(
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaf)) if is_key(leaf) else result
        for result, leaf in zip_strict(results, leaves)
    )


def _with_path(message: str, tree: Any) -> str:
    """Replaces the tensor number in a runtime message with the leaf's path."""
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    return re.sub(
        rf": tensor (\d+) of {len(paths)}:", lambda at: f": leaf {paths[int(at[1]) - 1]}:", message
    )


def _as_array(path: Any, leaf: Any, needs_rows: bool, takes_keys: bool) -> Any:
    def where() -> str:
        return f"leaf {jax.tree_util.keystr(path)}" if path else "the argument"

    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, int, float, complex)):
        raise TypeError(f"{where()} must be an array or a number, not {type(leaf).__name__}")
    if needs_rows and not np.ndim(leaf):
        raise ValueError(f"{where()} is a scalar, which has no rows")
    if takes_keys and is_key(leaf):
        return jax.random.key_data(leaf)
    dtype = getattr(leaf, "dtype", None)
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"{where()} has dtype {dtype}; supported are {', '.join(DTYPE_NAMES)}")
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
