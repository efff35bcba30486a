"""Optimizers that wrap another, in the shapes that are common, and one that uses curvature."""

import torch

from roundel._compat import zip_strict


class Sharpness(torch.optim.Optimizer):
    """As SAM is usually written: its `state_dict` lacks the inner optimizer's state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def __getstate__(self):
        return super().__getstate__() | {"inner": self.inner}

    @torch.no_grad()
    def climb(self):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        self._starts = {param: param.clone() for param in params}
        for param in params:
            param.add_(param.grad.to_dense(), alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for param, start in vars(self).pop("_starts", {}).items():
            param.copy_(start)
        self.inner.step()

    def step(self, closure=None):
        if closure is not None:
            self.climb()
            closure()
        self.descend()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class Damper:
    """Shrinks the weights at every second step. It is no `Optimizer`, and it rebinds a counter."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None, factor=0.95):
        self.inner.step(closure)
        self.count += 1
        if self.count % 2 == 0:
            for param in (p for group in self.param_groups for p in group["params"]):
                param.detach().mul_(factor)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.count = self.inner.param_groups, state["count"]


class DampingOptimizer(Damper, torch.optim.Optimizer):
    """As Lookahead is usually written: an `Optimizer` that never calls that class's `__init__`."""

    def __getstate__(self):
        return {name: vars(self)[name] for name in ("inner", "param_groups", "count")}

    def __setstate__(self, state):
        vars(self).update(state)


class Split(torch.optim.Optimizer):
    """Gives the first parameter to `SparseAdam`, and the others to `Adam`."""

    def __init__(self, params, **settings):
        first, *others = params
        self.parts = [
            torch.optim.SparseAdam([first], **settings),
            torch.optim.Adam(others, **settings),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def __getstate__(self):
        return super().__getstate__() | {"parts": self.parts}

    def step(self, closure=None):
        if closure is not None:
            closure()
        for part in self.parts:
            part.step()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, state):
        for part, own in zip_strict(self.parts, state):
            part.load_state_dict(own)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


class Newton(torch.optim.SGD):
    """Divides each gradient by a product with the Hessian. It needs `create_graph=True`."""

    def step(self, closure=None):
        if closure is not None:
            closure()
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        params = [param for param in params if param.requires_grad]
        with torch.enable_grad():
            slope = sum(param.grad.sum() for param in params)
        products = torch.autograd.grad(slope, params, allow_unused=True, materialize_grads=True)
        for param, product in zip_strict(params, products):
            param.grad = param.grad.detach() / (1 + product.detach().square())
        # Not super().step(), which runs the step hooks again once a plain SGD exists.
        with torch.no_grad():
            for group in self.param_groups:
                for param in (p for p in group["params"] if p.grad is not None):
                    param.sub_(param.grad, alpha=group["lr"])
