"""Every use of JAX's private modules, which are needed to declare an ordered effect."""

import jax

from roundel import _native

try:
    from jax._src import core, dispatch, effects

    class _Communication(effects.Effect):
        def __str__(self) -> str:
            return "Roundel's collectives"

        __repr__ = __str__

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

# JAX never prunes ops with this effect, and runs them in order. It threads a token through each
# program, and on to the next program that the same thread starts.
COMMUNICATION = _Communication()


def wait_for_programs() -> None:
    """Waits for this thread's compiled programs with collectives. Raises if one has failed."""
    token = _tokens.current_tokens.get(COMMUNICATION)
    if token is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        # Drop the failed token, or it would fail every later program and JAX's wait at exit.
        _tokens.output_runtime_tokens.clear()
        del _tokens.current_tokens[COMMUNICATION]
        raise
