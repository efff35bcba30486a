"""Runs one of `random_programs` on the ranks of a job, and as one process with the global batch."""

import contextlib
import copy
import pickle
import warnings

import torch

import roundel.torch as hvd
import wrappers
from roundel._compat import zip_strict

ROWS = 3  # Of one rank, in one backward pass.
STEPS_TO_NOTICE_DRIFT = 100
_IN_PLACE = {"optimizer_in_place", "model_in_place", "zero_", "replace"}


class Network(torch.nn.Module):
    def __init__(self, is_sparse, norm):
        super().__init__()
        self.table = torch.nn.Embedding(12, 3, sparse=is_sparse)
        self.hidden = torch.nn.Linear(3, 3, bias=False)
        self.norm = norm(3)
        self.last = torch.nn.Linear(3, 1)
        self.shift = torch.nn.ParameterList([torch.ones(1)])

    def forward(self, words):
        return self.last(self.norm(self.hidden(self.table(words))).tanh())[:, 0]


class Run:
    """The part that one process and the ranks have in common. It has the rows of `ranks`."""

    def __init__(self, program, ranks, norm, is_sparse, commits_fault):
        self.program, self.ranks, self.commits_fault = program, ranks, commits_fault
        torch.manual_seed(program.seed)
        self.model = Network(is_sparse, norm if program.has_norm else torch.nn.Identity).double()
        self.data = torch.Generator().manual_seed(program.seed)
        self.factor = 1 / program.size
        base = {
            "SGD": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.8),
            "Adam": lambda params: torch.optim.Adam(params, lr=0.05, eps=1e-3, weight_decay=0.1),
            "Split": lambda params: wrappers.Split(params, lr=0.05, eps=1e-3),
            "Newton": lambda params: wrappers.Newton(params, lr=0.1),
        }[program.optimizer](list(self.model.parameters()))
        self.optimizer = getattr(wrappers, program.wrapper)(base) if program.wrapper else base
        if program.is_scheduler_early:
            self.make_scheduler()
        self.distribute()
        if not program.is_scheduler_early:
            self.make_scheduler()
        self.first_state = copy.deepcopy(self.optimizer.state_dict())

    def make_scheduler(self):
        is_optimizer = isinstance(self.optimizer, torch.optim.Optimizer)
        target = self.optimizer if is_optimizer else self.optimizer.inner
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(target, 0.7)

    def distribute(self):
        self.plain, self.distributed = self.optimizer, None

    def train(self):
        for step in self.program.steps:
            self.fault = step.fault if self.commits_fault else None
            self.commit_fault_before_step()
            self.take(step)
            for name, ranks in step.events:
                if set(self.ranks) <= set(ranks):
                    getattr(self, name)()
        return torch.cat([each.detach().flatten() for each in self.model.parameters()])

    def commit_fault_before_step(self):
        if self.fault == "rate":
            self.optimizer.param_groups[-1]["lr"] *= 1.5
        elif self.fault == "weights":
            self.model.last.bias.data += 0.1
        elif self.fault == "old_state":
            self.optimizer.load_state_dict(copy.deepcopy(self.first_state))
        elif self.fault == "extra_schedule":
            self.schedule()

    def take(self, step):
        taker = self.plain if step.call == "plain" else self.optimizer
        climbs = self.program.wrapper == "Sharpness"

        def closure():
            (self.run_passes if climbs else self.compute_gradients)(step)
            self.commit_fault_after_backward(step)

        if climbs:
            self.compute_gradients(step)
        if step.call == "closure":
            return taker.step(closure)
        if climbs:
            taker.climb()
        closure()
        return taker.descend() if climbs else taker.step()

    def compute_gradients(self, step):
        if self.fault == "no_clearing":
            self.keep_gradients()
        else:
            self.clear(step)
        for _ in range(step.discarded_passes):
            self.backward(self.loss(step, None))
        if step.discarded_passes:
            self.clear(step)
        self.run_passes(step)
        if step.synchronizes and self.distributed:
            self.distributed.synchronize()
        grads = [each.grad for each in self.model.parameters() if each.grad is not None]
        with torch.no_grad():
            norm = sum(each.to_dense().square().sum() for each in grads)
            for grad in grads if step.clips else ():
                grad.mul_(1 / (1 + norm.item()))

    def commit_fault_after_backward(self, step):
        if self.fault == "scale_gradients":
            for param in (each for each in self.model.parameters() if each.grad is not None):
                param.grad.detach().mul_(0.5)
        if self.fault in ("skip", "drop_gradients"):
            self.clear(step)
        if self.fault == "skip":
            self.backward(self.penalty() * len(self.ranks))

    def run_passes(self, step):
        for index in range(step.passes):
            pauses = step.uses_no_sync and index < step.passes - 1 and self.distributed
            with self.distributed.no_sync() if pauses else contextlib.nullcontext():
                self.backward(self.loss(step, step.idle_rank))
        if step.busy_rank in self.ranks:
            self.backward(self.penalty())

    def loss(self, step, idle_rank):
        words = torch.randint(12, (self.program.size, ROWS), generator=self.data)
        if not (ranks := [rank for rank in self.ranks if rank != idle_rank]):
            return None
        outputs = self.model(words[ranks].flatten()).view(-1, ROWS)
        errors = [
            own - words[rank] / 6 + (self.model.shift[0] if rank in step.ranks_with_shift else 0)
            for rank, own in zip_strict(ranks, outputs)
        ]
        return torch.cat(errors).square().sum() / ROWS

    def penalty(self):
        return self.model.last.weight.square().sum()

    def backward(self, loss):
        if loss is not None:
            (loss * self.factor).backward(create_graph=self.program.optimizer == "Newton")

    def clear(self, step):
        ways = [step.clearing[rank] for rank in self.ranks]
        # A rank's zeros count as a gradient, so the other ranks get zeros too.
        way = next((way for way in ways if way in _IN_PLACE), ways[0])
        if way.startswith(("optimizer", "model")):
            getattr(self, way.partition("_")[0]).zero_grad(set_to_none="in_place" not in way)
        for param in (each for each in self.model.parameters() if each.grad is not None):
            if way == "none":
                param.grad = None
            elif way == "zero_":
                param.grad.detach_().zero_()
            elif way == "data":
                param.grad.data.zero_()
            elif way == "replace":
                param.grad = torch.zeros_like(param)

    def keep_gradients(self):
        """If one rank keeps its gradient, the average has that rank's share of it."""
        for param in (each for each in self.model.parameters() if each.grad is not None):
            param.grad.mul_(len(self.ranks) ** -1)

    def schedule(self):
        self.scheduler.step()

    def freeze(self):
        self.model.hidden.requires_grad_(False)

    def unfreeze(self):
        self.model.hidden.requires_grad_(True)

    def evaluate(self):
        with torch.no_grad():
            self.model.eval()(torch.arange(2))
        self.model.train()

    def go_on_with(self, duplicate):
        self.model, self.optimizer, self.scheduler = duplicate(
            (self.model, self.optimizer, self.scheduler)
        )
        self.plain, self.distributed = self.optimizer, None

    def deepcopy(self):
        self.go_on_with(copy.deepcopy)
        self.distribute()

    def pickle(self):
        self.go_on_with(lambda value: pickle.loads(pickle.dumps(value)))
        self.distribute()

    def elastic(self):
        self.model.zero_grad()

    def nothing(self):
        """These events must leave the training as it is."""

    broadcast = checkpoint = join = rewrap = load = load_plain = snapshot = nothing


class OneProcess(Run):
    def __init__(self, program, commits_fault):
        is_densified = program.sparse == "as_dense" and program.optimizer != "Split"
        is_sparse = bool(program.sparse) and not is_densified
        ranks = list(range(program.size))
        super().__init__(program, ranks, torch.nn.BatchNorm1d, is_sparse, commits_fault)


class OneRank(Run):
    wrap_count = 0

    def __init__(self, program, folder):
        is_faulty = hvd.rank() == program.faulty_rank
        commits_fault = is_faulty or program.fault in ("copy_on_all", "drop_wrapper")
        super().__init__(
            program, [hvd.rank()], hvd.SyncBatchNorm, bool(program.sparse), commits_fault
        )
        self.path = folder / "checkpoint"
        if program.op == "Average":
            self.factor = 1

    def distribute(self):
        program, self.plain = self.program, self.optimizer
        is_inside = program.wrapper and program.is_wrapper_outside
        self.wrapped = self.optimizer.inner if is_inside else self.optimizer
        self.rewrap()

    def rewrap(self):
        program = self.program
        OneRank.wrap_count += 1
        self.distributed = hvd.DistributedOptimizer(
            self.wrapped,
            self.model.named_parameters(),
            op=getattr(hvd, program.op),
            backward_passes_per_step=program.window,
            sparse_as_dense=program.sparse == "as_dense",
        )
        self.use(self.distributed)

    def use(self, optimizer):
        if self.wrapped is self.plain:
            self.optimizer = optimizer
        else:
            self.optimizer.inner = optimizer

    def commit_fault_before_step(self):
        super().commit_fault_before_step()
        if self.fault in ("copy_on_one", "copy_on_all"):
            self.original = self.distributed
            self.go_on_with(copy.deepcopy)
        elif self.fault == "drop_wrapper":
            self.use(self.wrapped)
            self.distributed = None

    def broadcast(self):
        hvd.broadcast_parameters(self.model.state_dict(), self.program.size - 1)
        hvd.broadcast_optimizer_state(self.optimizer, self.program.size - 1)

    def checkpoint(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        hvd.save_checkpoint(self.path, **parts)
        hvd.load_checkpoint(self.path, **parts)

    def join(self):
        hvd.join(model=self.model, optimizer=self.optimizer, scheduler=self.scheduler)

    def elastic(self):
        state = hvd.elastic.TorchState(self.model, self.optimizer, scheduler=self.scheduler)
        self.schedule()
        state.restore()
        state.sync()

    def load(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def load_plain(self):
        self.plain.load_state_dict(copy.deepcopy(self.plain.state_dict()))

    def snapshot(self):
        pickle.dumps(copy.deepcopy((self.model, self.optimizer)))


def outcome(program, folder):
    """On every rank: returns "equal", "differs", or what this rank has raised or been warned of."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # PyTorch's own, which one process gets too.
        warnings.filterwarnings(
            "ignore", "Using backward|Seems like|Detected call|TypedStorage|.*[Ss]parse.* invariant"
        )
        choices = {False, program.fault is not None}
        expected = [OneProcess(program, commits_fault).train() for commits_fault in choices]
        try:
            result = _compare(OneRank(program, folder), expected)
        except (hvd.HorovodInternalError, Warning) as error:
            hvd.abort("a program has ended")
            result = f"{type(error).__name__}: {error}"
    hvd.reset()
    # A rank that was stopped early has made fewer optimizers, and all must make the same number.
    for _ in range(hvd.allreduce(OneRank.wrap_count, op=hvd.Max) - OneRank.wrap_count):
        OneRank.wrap_count += 1
        hvd.DistributedOptimizer(torch.optim.SGD([torch.zeros(1)], 1))
    hvd.reset()  # The next program's abort would fail a rank that is still in this allreduce.
    return result


def _compare(run, expected):
    replicas = hvd.allgather(run.train()[None])
    if not (replicas == replicas[0]).all():
        for _ in range(STEPS_TO_NOTICE_DRIFT if run.program.fault else 0):
            run.optimizer.zero_grad()
            run.backward(run.model.last.weight.sin().sum())
            run.optimizer.step()
        hvd.barrier()
        return "differs"
    is_equal = any(torch.allclose(replicas[0], each, 1e-8, 1e-8) for each in expected)
    return "equal" if is_equal else "differs"
