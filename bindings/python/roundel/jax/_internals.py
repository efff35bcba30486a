"""All that Roundel uses of JAX's private modules: JAX has no public way to order an effect."""

import jax
from jax.extend.core import Effect

from roundel import _native

OLDEST = (0, 10)

if jax.__version_info__ < OLDEST:
    raise ImportError(f"Roundel needs JAX {OLDEST[0]}.{OLDEST[1]} or later, not {jax.__version__}")


class _Communication(Effect):
    def __str__(self) -> str:
        return "Roundel's collectives"

    __repr__ = __str__


COMMUNICATION = _Communication()
"""JAX never prunes what has this effect, and runs it in order: it threads a token through each
program, and from one program to the next that the same thread starts."""

try:
    from jax._src import core, dispatch, effects

    TOKEN = core.abstract_token
    _tokens = dispatch.runtime_tokens
    for _kinds in (
        effects.ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        _kinds.add_type(_Communication)
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"Roundel {_native.version()} cannot use JAX {jax.__version__}: {error}"
    ) from error


def wait_for_programs() -> None:
    """Waits for this thread's programs that have collectives, and raises if one has failed."""
    token = _tokens.current_tokens.get(COMMUNICATION)
    if token is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        # A token that has failed would fail every later program, and JAX's own wait at exit.
        _tokens.output_runtime_tokens.clear()
        del _tokens.current_tokens[COMMUNICATION]
        raise
