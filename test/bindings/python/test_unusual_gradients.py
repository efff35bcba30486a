"""Gradients that share memory, and backward passes that fail or have no end."""

import functools
from unittest import mock

import pytest
import torch

import roundel.torch as hvd
from jobs import raised
from roundel.torch import _graphs

LARGE = 1 << 19  # So many floats are sent while backward runs.


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, size=2)


def make(count, size, **options):
    params = [torch.nn.Parameter(torch.ones(size)) for _ in range(count)]
    return params, hvd.DistributedOptimizer(torch.optim.SGD(params, 0), **options)


def values(params):
    grads = [param.grad for param in params]
    assert all(grad is None or grad.min() == grad.max() for grad in grads)
    return [None if grad is None else grad[0].item() for grad in grads]


def own(*shape):
    return torch.full(shape, hvd.rank() + 1.0)


@pytest.mark.parametrize("size", [4, LARGE])
def test_backward_may_store_one_tensor_for_several_uses(on_ranks, size):
    def use():
        (a, b, c), optimizer = make(3, size, op=hvd.Sum)
        for _ in range(3):
            optimizer.zero_grad()
            # The gradient of `c` is computed from the memory that `a` and `b` get.
            ((c * 2 + a[None] + b[None]) * own(1, size)).sum().backward()
            optimizer.step()
        return values([a, b, c])

    assert on_ranks(use) == [[3, 3, 6]] * 2


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("is_flat", [False, True])
def test_gradients_may_be_parts_of_one_tensor(on_ranks, size, is_flat):
    def use():
        params, optimizer = make(3, size, op=hvd.Sum, backward_passes_per_step=2)
        flat = torch.zeros(3, size)
        for index, param in enumerate(params):
            param.grad = flat[index] if is_flat else None
        for _ in range(2):
            optimizer.zero_grad(set_to_none=not is_flat)
            for _ in range(4):
                (torch.cat(params) * own(1)).sum().backward()
            optimizer.step()
        return values(params), flat.mean().item()

    assert on_ranks(use) == [([12] * 3, 12 * is_flat)] * 2


@pytest.mark.parametrize("kind", ["same", "overlapping", "expanded", "inference"])
def test_any_tensor_may_be_assigned(on_ranks, kind):
    def use():
        (a, b), optimizer = make(2, 4, op=hvd.Sum)
        whole = own(6)
        with torch.inference_mode(kind == "inference"):
            a.grad, b.grad = {
                "same": [own(4)] * 2,
                "overlapping": [whole[:4], whole[2:]],
                "expanded": [own(1).expand(4), own(4)],
                "inference": [own(4), own(4)],
            }[kind]
            optimizer.step()
        return values([a, b])

    assert on_ranks(use) == [[3, 3]] * 2


def fail_after_sending(first, second, last):
    failing = last * 1
    failing.register_hook(lambda _: 1 / 0)
    raised(ZeroDivisionError, (failing.sum() + (second * 100).sum() + (first * 100).sum()).backward)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_are_dropped_after_a_failed_backward_stay_dropped(on_ranks, op):
    def use():
        params, optimizer = make(3, LARGE, op=op)
        for _ in range(2):
            fail_after_sending(*params)
            torch.nn.ParameterList(params).zero_grad()
            sum((param * own(1)).sum() for param in params[1:]).backward()
            optimizer.step()
            result = values(params)
            optimizer.zero_grad()
        return result

    assert on_ranks(use) == [[None, *[3 if op == hvd.Sum else 1.5] * 2]] * 2


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a recent compiled autograd")
def test_compiled_autograd_leaves_the_reduction_to_synchronize_or_step(on_ranks):
    def use():
        params, optimizer = make(2, LARGE, op=hvd.Sum)

        def backward():
            optimizer.zero_grad()
            loss = sum((param * own(1)).sum() for param in params)
            with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
                loss.backward()

        backward()
        optimizer.step()
        stepped = values(params)
        backward()
        params[0].grad.mul_(2)
        message = str(raised(RuntimeError, optimizer.step))
        return stepped, "call optimizer.synchronize()" in message

    assert on_ranks(use) == [([3, 3], True)] * 2


def test_a_step_after_a_replay_does_not_reduce_again(on_ranks):
    def use():
        (param,), optimizer = make(1, 4, op=hvd.Sum)

        class Graph:
            def capture_end(self):
                pass

            def replay(self):
                param.grad.data.fill_(3)

        with mock.patch("torch.cuda.CUDAGraph", Graph), mock.patch("torch.cuda.current_stream"):
            graph = Graph()
            _graphs.watch_capture()
            (param * own(1)).sum().backward()
            graph.capture_end()
            with mock.patch("roundel._waiting.streams_to_wait_for", set()):
                for _ in range(2):
                    graph.replay()
                    optimizer.step()
        return values([param])

    assert on_ranks(use) == [[3]] * 2
