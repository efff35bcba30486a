"""The native fast paths must behave exactly like the Python functions that they wrap."""

import inspect
import pickle
import sys
import weakref

import numpy as np
import pytest

import roundel.numpy as hvd

# native/fast_path.cc relies on the order of these parameters.
ALLREDUCE = "tensor average name op prescale_factor postscale_factor process_set"
PARAMETERS = {
    "allreduce_": f"{ALLREDUCE} timeout",
    "allreduce_async_": ALLREDUCE,
    "broadcast_": "tensor root_rank name process_set timeout",
    "broadcast_async_": "tensor root_rank name process_set",
    "synchronize": "handle timeout",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_fast_paths_keep_name_signature_and_help(name):
    fast_path = getattr(hvd, name)
    for function in (fast_path, pickle.loads(pickle.dumps(fast_path))):
        assert function.__name__ == name
        assert function.__doc__ == fast_path.__wrapped__.__doc__
        assert list(inspect.signature(function).parameters) == PARAMETERS[name].split()
        assert inspect.isroutine(function)
        assert weakref.ref(function)() is function


def test_every_argument_reaches_its_parameter(shared_job):
    def use():
        second = hvd.add_process_set([1])
        made_at_run_time = "".join(["o", "p"])
        calls = [
            ("allreduce_", (), {}, 1.5),
            ("allreduce_", (False,), {}, 3),
            ("allreduce_", (None, "a", hvd.Sum, 2, 5, hvd.global_process_set, 60), {}, 30),
            (
                "allreduce_",
                (),
                {"postscale_factor": 3, "op": hvd.Product, "prescale_factor": 2},
                24,
            ),
            ("allreduce_", (), {made_at_run_time: hvd.Max}, 2),
            ("allreduce_async_", (None, "b", hvd.Product, 2, 3), {}, 24),
            ("allreduce_async_", (), {"average": False}, 3),
            ("broadcast_", (1, "c", hvd.global_process_set, 60), {}, 2),
            ("broadcast_async_", (), {"name": "d", "root_rank": 0}, 1),
        ]
        if second.included():
            calls += [
                ("allreduce_", (), {"process_set": second}, 2),
                ("broadcast_async_", (1, None, second), {}, 2),
            ]
        for name, arguments, keywords, expected in calls:
            array = np.array([hvd.rank() + 1.0])
            result = getattr(hvd, name)(array, *arguments, **keywords)
            if "async" in name:
                result = hvd.synchronize(timeout=60, handle=result)
            assert result is array
            assert array[0] == expected, (name, arguments, keywords)
        hvd.remove_process_set(second)

    shared_job(use)


def test_wrong_calls_raise_what_the_python_function_does(shared_job):
    def use():
        array = np.ones(1)
        for name, arguments, keywords in [
            ("allreduce_", (), {}),
            ("allreduce_", (array,), {"tensor": array}),
            ("allreduce_", (array,), {"colour": 1}),
            ("allreduce_", (array,), {"op": "sum"}),
            ("allreduce_", (array,), {"timeout": -1}),
            ("allreduce_", (array, True), {"op": hvd.Sum}),
            ("allreduce_", ([1.0],), {}),
            ("allreduce_async_", (array,), {"timeout": 1}),
            ("allreduce_async_", (array, *[None] * 9), {}),
            ("broadcast_", (array,), {}),
            ("broadcast_async_", (array, 0), {"process_set": None}),
            ("synchronize", ("handle",), {}),
        ]:
            fast_path = getattr(hvd, name)
            errors = []
            for function in (fast_path, fast_path.__wrapped__):
                with pytest.raises((TypeError, ValueError)) as caught:
                    function(*arguments, **keywords)
                errors.append(repr(caught.value))
            assert errors[0] == errors[1]

    shared_job(use)


def test_fast_paths_skip_the_python_function_and_keep_no_reference(shared_job):
    def functions_entered(array):  # Before Python 3.11, profiling copies a frame's variables.
        entered = set()
        sys.setprofile(lambda frame, event, argument: entered.add(frame.f_code.co_name))
        hvd.allreduce_(array, op=hvd.Sum)
        hvd.broadcast_(array, root_rank=0)
        hvd.synchronize(hvd.allreduce_async_(array, name="a"))
        hvd.synchronize(hvd.broadcast_async_(array, 0))
        sys.setprofile(None)
        return entered

    def use():
        array = np.ones(1)
        references = sys.getrefcount(array)
        entered = functions_entered(array)
        assert "view" in entered
        assert entered.isdisjoint(PARAMETERS)
        assert sys.getrefcount(array) == references

    shared_job(use)
