"""The gradients of TensorFlow's collectives, against finite differences."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import derivatives
import roundel.tensorflow as hvd
from jobs import raised
from tensorflow_modes import MODES, SETTINGS, evaluate


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, size=3, **SETTINGS)


def gradient(call, x, weights=1):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.math.real(tf.reduce_sum(call(x) * weights))
    return tf.convert_to_tensor(tape.gradient(loss, x))


@pytest.mark.parametrize("dtype", derivatives.TOLERANCES)
@pytest.mark.parametrize("mode", [*MODES, "xla"])
@pytest.mark.long_except("eager-(float16|float64|complex64)|xla-float32")
def test_every_collective_and_op(on_ranks, mode, dtype):
    def gradient_of(call, x, weights):
        dtypes = []

        def program():
            result = gradient(call, *(tf.cast(tf.constant(each), dtype) for each in (x, weights)))
            dtypes.append(result.dtype.name)
            return tf.cast(result, tf.complex128)

        return np.array(evaluate(mode, program)), dtypes[0]

    on_ranks(lambda: derivatives.check_all(hvd, dtype, gradient_of, is_uneven=mode != "xla"))


@pytest.mark.parametrize("mode", [*MODES, "xla"])
def test_an_alltoall_whose_rows_are_picked_or_unused(on_ranks, mode):
    third = 1 / 3

    def use():
        def picked(x):
            return tf.gather(hvd.alltoall(x), [0])

        def unused(x):
            _, received = hvd.alltoall(x, [1, 1, 1])
            return x * tf.cast(received, x.dtype)

        def program():
            results = [gradient(call, tf.ones(3, tf.float64), third) for call in (picked, unused)]
            assert [each.dtype for each in results] == [tf.float64] * 2
            return results

        return evaluate(mode, program)

    assert on_ranks(use) == [[[third * (rank == 0)] * 3, [third] * 3] for rank in range(3)]


def test_adasum_has_no_gradient(on_ranks):
    def use():
        call = functools.partial(hvd.allreduce, op=hvd.Adasum)
        raised(NotImplementedError, gradient, call, tf.ones(2), match="no gradient")

    on_ranks(use)


def test_a_gradient_has_the_tensors_dtype_whatever_the_output_gradients(on_ranks):
    def use():
        dtypes = set()
        for collective in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
            tensor = tf.Variable(tf.ones([hvd.size()], tf.float64))
            with tf.GradientTape() as tape:
                result = collective(tensor)
            dtypes.add(tape.gradient(result, tensor, tf.ones(tf.shape(result))).dtype.name)
        return dtypes

    assert all(dtypes == {"float64"} for dtypes in on_ranks(use))
