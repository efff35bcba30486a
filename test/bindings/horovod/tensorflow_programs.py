"""One rank of the comparison for TensorFlow and Keras.

It only knows Horovod's names, and also runs on Horovod's Python 3.9 with Keras 2.
"""

import contextlib
import functools
import inspect
import time
import warnings

import horovod.keras as plain_keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

from recording import Recorder

v1 = tf.compat.v1
KNOWN_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.FailedPreconditionError,
    tf.errors.InvalidArgumentError,
    NotImplementedError,
    RuntimeError,
    TypeError,
    ValueError,
)
DTYPES = ("int32", "int64", "float16", "float32", "float64")
OPS = {name: getattr(hvd, name) for name in ("Average", "Sum", "Min", "Max", "Product")}


def describe_tensor(value):
    if isinstance(value, tf.IndexedSlices):
        return {"slices": [describe_tensor(value.values), np.asarray(value.indices).tolist()]}
    if not isinstance(value, (tf.Tensor, tf.Variable, np.ndarray, np.generic)):
        return None
    array = np.asarray(value)
    return {
        "tensor": [str(array.dtype), array.shape],
        "values": array.astype(float).ravel().tolist(),
    }


record = Recorder(KNOWN_ERRORS, describe_tensor)


def data(*shape, dtype="float32", seed=0):
    values = (np.arange(np.prod(shape)) * (3 + seed) + 5 * hvd.rank()) % 11 - 4
    return tf.constant(values.astype(dtype).reshape(shape))


@contextlib.contextmanager
def session():
    with tf.Graph().as_default(), v1.Session() as opened:
        yield opened


def in_session(program):
    with session() as opened:
        fetches = program()
        opened.run(v1.global_variables_initializer())
        return opened.run(fetches)


MODES = {
    "eagerly": lambda program: program(),
    "in a function": lambda program: tf.function(program, autograph=False)(),
    "in a session": in_session,
}


def with_gradient(function, shape):
    given = data(*shape)
    with tf.GradientTape() as tape:
        tape.watch(given)
        outputs = tf.nest.flatten(function(given))
        output = tf.concat([each for each in outputs if each.dtype.is_floating], axis=0)
        weights = tf.reshape(tf.range(tf.size(output)) % 5 + hvd.rank(), tf.shape(output))
        loss = tf.reduce_sum(output * tf.cast(weights, output.dtype))
    return tape.gradient(loss, given)


def collectives(members, where):
    rank, count, root = hvd.rank(), members.size(), members.ranks[-1]
    on = {"process_set": members}
    factors = {"prescale_factor": 0.5, "postscale_factor": 3.0}
    splits = [(rank + member) % 3 for member in range(count)]
    cases = {
        f"allreduce {name}": (functools.partial(hvd.allreduce, op=op, **on), (3, 2))
        for name, op in OPS.items()
    }
    cases |= {
        "scaled allreduce": (lambda x: hvd.allreduce(x, op=hvd.Sum, **factors, **on), (4,)),
        "fp16 allreduce": (
            lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16, **on),
            (4,),
        ),
        "grouped_allreduce": (lambda x: hvd.grouped_allreduce([x, x + 1], op=hvd.Sum, **on), (4,)),
        "allgather": (lambda x: hvd.allgather(x, **on), (rank + 1, 2)),
        "grouped_allgather": (lambda x: hvd.grouped_allgather([x, x[:1]], **on), (rank + 1, 2)),
        "broadcast": (lambda x: hvd.broadcast(x, root, **on), (2, 2)),
        "alltoall": (lambda x: hvd.alltoall(x, **on), (2 * count, 2)),
        "alltoall with splits": (lambda x: hvd.alltoall(x, splits, **on), (sum(splits), 2)),
        "reducescatter": (lambda x: hvd.reducescatter(x, **on), (5, 2)),
        "scaled reducescatter": (lambda x: hvd.reducescatter(x, op=hvd.Sum, **factors, **on), (5,)),
        "grouped_reducescatter": (lambda x: hvd.grouped_reducescatter([x, x + 1], **on), (5, 2)),
    }
    for name, (function, shape) in cases.items():
        is_uneven = "allgather" in name or "splits" in name or "reducescatter" in name
        for dtype in DTYPES:
            record(f"{name} of {dtype} {where}", function, data(*shape, dtype=dtype))
        for mode, evaluate in MODES.items():
            label = f"{name} {where}, {mode}"
            record(label, evaluate, lambda f=function, s=shape: f(data(*s)))
            if is_uneven and mode != "eagerly":
                continue  # Horovod hangs in some of these gradients.
            record(
                f"gradient of {label}", evaluate, lambda f=function, s=shape: with_gradient(f, s)
            )

    slices = tf.IndexedSlices(data(2, 2), tf.constant([rank, 3]), tf.constant([4, 2]))
    record(f"slices {where}", hvd.allreduce, slices, **on)
    record(f"mixed group {where}", hvd.grouped_allreduce, [data(2), slices], op=hvd.Sum, **on)
    record(f"broadcast_object {where}", hvd.broadcast_object, {"r": rank}, root, **on)
    record(f"allgather_object {where}", hvd.allgather_object, [rank] * rank, **on)
    for inplace in (False, True):
        variables = [tf.Variable(data(2), name="a"), tf.Variable(data(3, dtype="int64"), name="b")]
        hvd.broadcast_variables(variables, root, inplace=inplace, **on)
        record(f"broadcast_variables {where}, inplace={inplace}", list, variables)


def with_session(function):
    with session() as opened:
        return function(opened)


def interface():
    for prefix, module in (("", hvd), ("tensorflow.keras.", hvd_keras), ("keras.", plain_keras)):
        for name in (
            "DistributedOptimizer",
            "allreduce",
            "allgather",
            "broadcast",
            "reducescatter",
        ):
            names = list(inspect.signature(getattr(module, name)).parameters)
            record(f"first arguments of {prefix}{name}", list, names[:2])
    for name in ("rank_op", "local_rank_op", "size_op", "local_size_op", "process_set_included_op"):
        record(name, getattr(hvd, name))
    rank = hvd.rank()
    record(
        "broadcast_object in a session", with_session, lambda s: hvd.broadcast_object(rank, 1, s)
    )
    record("allgather_object in a session", with_session, lambda s: hvd.allgather_object(rank, s))
    record("broadcast_object_fn", with_session, lambda s: hvd.broadcast_object_fn(1, s)(rank))
    record("broadcast_", hvd.broadcast_, [tf.Variable(data(2))], 1)
    record("plain allreduce", hvd_keras.allreduce, float(hvd.rank()))
    record("plain allgather", hvd_keras.allgather, [hvd.rank()])
    record("plain broadcast", hvd_keras.broadcast, np.array([hvd.rank()]), 1)
    record("plain reducescatter", plain_keras.reducescatter, np.arange(4.0))


def misuse():
    rank, slices = hvd.rank(), tf.IndexedSlices(data(1, 2), tf.constant([0]))
    record("shapes differ", hvd.allreduce, data(rank + 1))
    record("dtypes differ", hvd.allreduce, data(1, dtype=DTYPES[rank]), op=hvd.Sum)
    record("roots differ", hvd.broadcast, data(1), rank)
    record("rows differ", hvd.allgather, data(1, rank + 1))
    record("no such root", hvd.broadcast, data(1), 9)
    record("too many rows", hvd.alltoall, data(1), [1] * hvd.size())
    record("indivisible rows", hvd.alltoall, data(7))
    record("scalar allgather", hvd.allgather, tf.constant(1))
    record("scalar reducescatter", hvd.reducescatter, tf.constant(1.0))
    record("reducescatter Max", hvd.reducescatter, data(4), op=hvd.Max)
    record("strings", hvd.allgather, tf.constant(["a"]))
    record("op and average", hvd.allreduce, data(1), average=True, op=hvd.Sum)
    record("scaled slices", hvd.allreduce, slices, prescale_factor=2.0)
    record("Max of slices", hvd.allreduce, slices, op=hvd.Max)
    record("eager global variables", hvd.broadcast_global_variables, 0)
    record("fused normalisation", hvd.SyncBatchNormalization, fused=True)
    record(
        "Adasum for Keras", hvd_keras.DistributedOptimizer, tf.keras.optimizers.SGD(), op=hvd.Adasum
    )
    record(
        "layers that are none",
        hvd.PartialDistributedGradientTape,
        tf.GradientTape(),
        local_layers=[1],
    )


def with_tape(local=False, **options):
    weight, table, own = (tf.Variable(data(3, 2, seed=seed)) for seed in range(3))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight**2 * own) + tf.reduce_sum(tf.gather(table, [hvd.rank()]) ** 2)
    tape = hvd.DistributedGradientTape(tape, **options)
    if local:
        tape.register_local_source(own)
    return tape.gradient(loss, [weight, table, own, tf.Variable(1.0)])


def with_v1_optimizer(**options):
    with session() as opened:
        weight = v1.Variable(data(4))
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.01, 0.5), **options)
        counter = v1.train.get_or_create_global_step()
        step = optimizer.minimize(tf.reduce_sum((weight - data(4, seed=1)) ** 2), counter)
        opened.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        opened.run(hvd.broadcast_global_variables(1))
        for _ in range(6):
            opened.run(step)
        return opened.run([weight, counter])


def with_fit(normalise=False, **options):
    layers = tf.keras.layers
    stack = [hvd.SyncBatchNormalization()] if normalise else []
    last = layers.Dense(1, kernel_initializer="ones")
    model = tf.keras.Sequential([tf.keras.Input([2]), *stack, last])
    model.compile(hvd_keras.DistributedOptimizer(tf.keras.optimizers.SGD(0.01), **options), "mse")
    callbacks = [
        hvd_keras.callbacks.MetricAverageCallback(),
        hvd_keras.callbacks.LearningRateWarmupCallback(0.01, 2, momentum_correction=False),
        hvd_keras.callbacks.LearningRateScheduleCallback(0.01, 0.5, 2, momentum_correction=False),
    ]
    options = {"batch_size": 3, "epochs": 4, "shuffle": False, "verbose": 0, "callbacks": callbacks}
    history = model.fit(data(12, 2) / 4, data(12, 1, seed=1) / 4, **options).history
    return model.get_weights(), [np.array(history[name], np.float32) for name in ("loss", "lr")]


def training():
    record("tape", with_tape)
    record("tape, Sum and dense", with_tape, op=hvd.Sum, sparse_as_dense=True)
    record("tape, groups", with_tape, groups=2, sparse_as_dense=True, gradient_predivide_factor=2.0)
    record("tape, local source", with_tape, local=True)
    record("tape, unscaled local source", with_tape, local=True, scale_local_gradients=False)
    record("v1 optimizer", with_v1_optimizer)
    for average in (False, True):
        window = {"backward_passes_per_step": 2, "average_aggregated_gradients": average}
        record(f"v1 optimizer, {window}", with_v1_optimizer, **window)
    record("fit", with_fit)
    record("fit, Sum", with_fit, op=hvd.Sum)
    record("fit, normalised", with_fit, normalise=True)


def joining():
    if hvd.rank() > 0:
        record("allreduce after a join", hvd.allreduce, data(3))
        time.sleep(0.3 * hvd.rank())
    record("join", hvd.join)


def main():
    warnings.simplefilter("ignore")
    record("allreduce before init", hvd.allreduce, tf.ones(1))
    record("allgather before init", hvd.allgather, tf.ones(1))
    hvd.init(process_sets="dynamic")
    interface()
    collectives(hvd.global_process_set, "on all")
    if hvd.size() > 2:
        pair = hvd.add_process_set([0, 2])
        if pair.included():
            collectives(pair, "on a set")
        hvd.allreduce(data(1))
    misuse()
    training()
    joining()
    record.save(hvd.rank())


if __name__ == "__main__":
    main()
