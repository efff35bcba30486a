"""Draws PyTorch training programs from the ways in which people use optimizers and gradients.

A program is plain data, which `program_runner` runs. Without a fault, everything in it is
supported, including what only some ranks do. A fault is something that the manual forbids.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, field

COLLECTIVE_EVENTS = ["broadcast", "checkpoint", "join", "elastic", "deepcopy", "pickle", "rewrap"]
SHARED_EVENTS = ["schedule", "freeze", "unfreeze"]
HARMLESS_EVENTS = ["load", "load_plain", "snapshot", "evaluate"]  # Any rank may do these alone.
FAULTS = [
    "rate",
    "weights",
    "old_state",
    "extra_schedule",
    "skip",
    "drop_gradients",
    "scale_gradients",
    "no_clearing",
    "no_synchronize",
    "copy_on_one",
    "copy_on_all",
    "drop_wrapper",
    "uneven_climb",
]
# These would even out a fault's drift before the rotating comparison has come to it.
_EQUALIZING_EVENTS = {"broadcast", "checkpoint", "join", "elastic"}


@dataclass
class Step:
    clearing: list[str]  # By rank.
    discarded_passes: int  # Backward passes whose gradients all ranks clear again.
    passes: int
    uses_no_sync: bool
    idle_rank: int | None  # It runs no backward pass.
    busy_rank: int | None  # It runs one more.
    ranks_with_shift: list[int]  # The others leave that parameter out of their loss.
    clips: bool
    synchronizes: bool
    call: str  # "step", "closure" or "plain".
    events: list[tuple[str, list[int]]] = field(default_factory=list)  # Afterwards, with ranks.
    fault: str | None = None


@dataclass
class Program:
    seed: int
    size: int
    optimizer: str
    wrapper: str | None
    is_wrapper_outside: bool
    sparse: str | None  # "gathered" or "as_dense".
    has_norm: bool
    op: str
    window: int
    is_scheduler_early: bool
    faulty_rank: int
    steps: list[Step] = field(default_factory=list)

    @property
    def fault(self):
        return next((step.fault for step in self.steps if step.fault), None)


def draw(seed, size):
    chance = random.Random(seed)
    optimizer = chance.choice(["SGD", "SGD", "Adam", "Split", "Newton"])
    layouts = {
        "SGD": [None, None, "gathered", "as_dense"],
        "Adam": [None, "as_dense"],
        "Split": ["gathered", "as_dense"],
        "Newton": [None],
    }
    wrappers = [None, None, "Damper", "DampingOptimizer"]
    wrappers += ["Sharpness"] * 2 * (optimizer in ("SGD", "Adam"))  # It fits no other.
    program = Program(
        seed,
        size,
        optimizer,
        wrapper=chance.choice(wrappers),
        is_wrapper_outside=chance.random() < 0.5,
        sparse=chance.choice(layouts[optimizer]),
        has_norm=chance.random() < 0.3,
        op=chance.choice(["Average", "Average", "Sum"]),
        window=chance.choice([1, 1, 2, 3]),
        is_scheduler_early=chance.random() < 0.5,
        faulty_rank=chance.randrange(size),
    )
    count = chance.randint(3, 6)
    faulty_step = chance.randrange(1, count) if chance.random() < 0.35 else None
    for index in range(count):
        fault = chance.choice(_faults_of(program)) if index == faulty_step else None
        program.steps.append(_draw_step(chance, program, fault))
    return program


def _faults_of(program):
    left_out = set()
    if program.has_norm:
        left_out |= {"copy_on_one", "skip"}  # They may end in a DeadlockError, which takes seconds.
    if program.optimizer == "Newton":
        # It needs gradients with a graph, and leaves some without.
        left_out |= {"drop_gradients", "no_clearing"}
    if program.wrapper == "Sharpness" and program.op == "Sum":
        left_out.add("no_clearing")  # It changes only the direction in which one rank climbs.
    if program.wrapper == "Sharpness" and program.window > 1:
        # Each rank then climbs along its own gradient. That is a variant of SAM, and no error.
        left_out |= {"no_synchronize", "uneven_climb", "drop_wrapper"}
        # Its second window ends only in the step, so these would change one rank's local share.
        left_out |= {"skip", "drop_gradients", "scale_gradients"}
    return [fault for fault in FAULTS if fault not in left_out]


def _draw_step(chance, program, fault):
    ranks = range(program.size)
    climbs = program.wrapper == "Sharpness"

    def some_ranks():
        return sorted(chance.sample(ranks, chance.randint(0, program.size)))

    def one_rank(is_possible):
        return chance.choice(ranks) if is_possible and chance.random() < 0.2 else None

    discarded_passes = chance.choice([0, 0, 0, 1, 2, 3])
    step = Step(
        clearing=_draw_clearing(chance, program, discarded_passes > 0, fault),
        discarded_passes=discarded_passes,
        passes=chance.choice([program.window, chance.randint(1, 3)]),
        uses_no_sync=chance.random() < 0.3,
        idle_rank=one_rank(not program.has_norm and not climbs),
        busy_rank=one_rank(not climbs),
        ranks_with_shift=some_ranks() if chance.random() < 0.4 else list(ranks),
        clips=chance.random() < 0.4 or fault == "no_synchronize",
        synchronizes=chance.random() < 0.2,
        call=chance.choice(["step", "step", "closure", "plain"]),
        fault=fault,
    )
    if fault == "uneven_climb" and not program.has_norm:
        step.busy_rank = program.faulty_rank
    if step.discarded_passes and "replace" in step.clearing:
        step.idle_rank = None  # Its zeros would count as assigned, and not as a skip.
    if "keep" in step.clearing or fault == "no_clearing":
        step.idle_rank = None  # It would clip what it has kept, before that is averaged.
    if fault == "skip":
        step.idle_rank = None  # A rank without a backward pass has nothing to skip.
    is_regular = step.passes == program.window and step.busy_rank is None
    is_counted = "data" not in step.clearing and "keep" not in step.clearing
    may_end_early = program.window > 1 and not (
        is_regular and (is_counted or not step.discarded_passes)
    )
    if may_end_early and (step.clips or climbs):
        step.synchronizes = True
    if may_end_early and fault in ("skip", "drop_gradients", "scale_gradients"):
        step.synchronizes = True  # Until then, the gradients are the rank's own to change.
    if fault in ("no_synchronize", "uneven_climb"):
        step.synchronizes = False
    for _ in range(chance.randint(0, 3)):
        name = chance.choice(COLLECTIVE_EVENTS + SHARED_EVENTS * 2 + HARMLESS_EVENTS)
        if name not in _EQUALIZING_EVENTS or not (fault or program.fault):
            step.events.append((name, some_ranks() if name in HARMLESS_EVENTS else list(ranks)))
    return step


def _draw_clearing(chance, program, skips, fault):
    dropping = ["optimizer", "model", "none"]
    zeroing = ["optimizer_in_place", "model_in_place", "zero_"] + ["replace"] * (
        not program.sparse and not fault
    )
    ways = dropping + zeroing
    if chance.random() < 0.3:
        # After a skip, it is open whether an unused parameter is left with None or with zeros.
        ways = chance.choice([dropping, zeroing]) if skips else ways
        return [chance.choice(ways) for _ in range(program.size)]
    if program.optimizer != "Newton" and not fault:
        # The manual has the limits of these two.
        ways += ["data"] * (not program.sparse and not (skips and program.op == "Sum"))
        ways += ["keep"] * (program.op == "Average")
    return [chance.choice(ways)] * program.size
