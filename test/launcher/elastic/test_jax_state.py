import sys

from jobs import environment, run

PROGRAM = """
import os, signal
import jax, jax.numpy as jnp
import roundel.jax as hvd

@jax.jit
def step(total):
    square = jnp.ones((200, 200)) + 0 * total  # Enough work to be dispatched asynchronously.
    return total + hvd.allreduce((square @ square)[0, 0] / 200, op=hvd.Sum)

@hvd.elastic.run
def train(state):
    while state.step < 6:
        if state.step == 3 and hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        state.total, state.step = step(state.total), state.step + 1
        if state.step % 2 == 0:
            state.commit()

hvd.init()
state = hvd.elastic.JaxState(total=jnp.zeros(()), step=0)
train(state)
print("total", state.total)
"""


def test_a_step_that_fails_in_the_background_is_not_committed():
    command = ["roundelrun", "-np", 2, "--min-np", 1, sys.executable, "-c", PROGRAM]
    # Two steps of two ranks were committed, and the survivor takes the other four.
    assert "total 8.0" in run(*command, env=environment(JAX_PLATFORMS="cpu")).stdout
