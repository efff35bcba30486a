"""The gradients of PyTorch's collectives, against finite differences."""

import math

import pytest
import torch

import derivatives
import roundel.torch as hvd
from jobs import raised
from roundel._compat import zip_strict


def check_all(dtype, transform=lambda call: call):
    def gradient_of(call, x, weights):
        x, weights = (torch.from_numpy(each).to(getattr(torch, dtype)) for each in (x, weights))
        loss = torch.real((transform(call)(x.requires_grad_()) * weights).sum())
        (gradient,) = torch.autograd.grad(loss, x)
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float64))
        return wide.resolve_conj().numpy(), str(gradient.dtype).removeprefix("torch.")

    derivatives.check_all(hvd, dtype, gradient_of)


@pytest.mark.parametrize("dtype", derivatives.TOLERANCES)
def test_every_collective_and_op(shared_job, dtype):
    shared_job(check_all, dtype, size=3)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a gather breaks its graphs")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.long_except("aot_eager")
def test_compiled_nonlinear_ops(shared_job, backend):
    def reductions(x):
        low = hvd.allreduce(x.T, op=hvd.Min, prescale_factor=-2.0)
        product, _ = hvd.grouped_allreduce([x, x.long()], op=hvd.Product, postscale_factor=3.0)
        return (low.T * product).sum()

    def use():
        torch.compiler.reset()
        compiled = torch.compile(reductions, fullgraph=True, backend=backend)
        x = torch.tensor([[0.0, 2.0], [3.0, hvd.rank() - 0.5]], requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, reductions)))

    shared_job(use)


def test_ties_and_values_at_the_limits(shared_job):
    def gradient(op, *values):
        x = torch.tensor(values[hvd.rank()], requires_grad=True)
        return torch.autograd.grad(hvd.allreduce(x, op=op), x)[0].item() / hvd.size()

    def use():
        raised(NotImplementedError, gradient, hvd.Adasum, 1.0, 2.0, 3.0, match="no gradient")
        return [
            gradient(hvd.Max, 2.0, 2.0, 2.0),
            gradient(hvd.Min, -math.inf, 0.0, math.inf),
            gradient(hvd.Max, 1.0, math.nan, 2.0),
            gradient(hvd.Product, 2.0**-100, 2.0**-100, 2.0),  # The product underflows.
        ]

    by_case = list(zip_strict(*shared_job(use, size=3)))
    assert by_case == [(1 / 3,) * 3, (1, 0, 0), (0, 1, 0), (2.0**-99, 2.0**-99, 0)]


def test_the_second_derivative_of_a_product_with_zeros(shared_job):
    xs = torch.tensor([[2.0, 0.0, 0.0, 0.0], [3.0, 5.0, 0.0, 0.0], [-1.0, 4.0, 7.0, 0.0]])

    def second(x, product, factors):
        (first,) = torch.autograd.grad(product(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad((first * factors).sum(), x)[0]

    def use():
        got = second(xs[hvd.rank()], lambda x: hvd.allreduce(x, op=hvd.Product), hvd.rank() + 1)
        expected = second(xs.clone(), lambda x: 3 * math.prod(x), torch.arange(1, 4)[:, None])
        torch.testing.assert_close(got, expected[hvd.rank()])

    shared_job(use, size=3)
