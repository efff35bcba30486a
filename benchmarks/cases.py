"""What the benchmark measures. Horovod's environment imports this on Python 3.9."""

from __future__ import annotations

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB
FLOAT_BYTES = 4
RESNET50_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))
"""The width and the number of blocks of each stage."""


@dataclass(frozen=True)
class Case:
    """An in-place float32 sum of tensors with these element counts."""

    label: str
    counts: tuple[int, ...]
    samples: int
    """How often the tensors are filled, reduced and checked."""
    calls: int = 1
    """Timed calls in each sample."""


def resnet50_gradients() -> tuple[int, ...]:
    """The sizes of ResNet-50's 161 parameters, in the order that backward yields them."""

    def convolution(inputs: int, outputs: int, kernel: int) -> list[int]:
        return [inputs * outputs * kernel * kernel, outputs, outputs]  # with its batch norm

    counts = convolution(3, 64, 7)
    channels = 64
    for width, blocks in RESNET50_STAGES:
        for block in range(blocks):
            counts += convolution(channels, width, 1)
            counts += convolution(width, width, 3)
            counts += convolution(width, 4 * width, 1)
            if block == 0:
                counts += convolution(channels, 4 * width, 1)
            channels = 4 * width
    counts += [channels * 1000, 1000]
    return tuple(reversed(counts))


GUARDED_BATCHES = (4, 8)
"""The images for each rank in a step with which the cost of the guards is compared."""

MANY_TENSORS = Case("1,000 tensors of 1 KiB", (KIB // FLOAT_BYTES,) * 1000, samples=5, calls=3)
REDUCTIONS = (
    Case("4 B", (1,), samples=40, calls=20),
    Case("64 KiB", (64 * KIB // FLOAT_BYTES,), samples=25, calls=20),
    Case("1 MiB", (MIB // FLOAT_BYTES,), samples=15, calls=20),
    Case("64 MiB", (64 * MIB // FLOAT_BYTES,), samples=5, calls=3),
    MANY_TENSORS,
    Case("ResNet-50 gradients", resnet50_gradients(), samples=5, calls=3),
)
ALL_SIZES = REDUCTIONS + tuple(
    Case(f"{size} B", (size // FLOAT_BYTES,), samples=10, calls=10)
    for size in (64, KIB, 8 * KIB, 256 * KIB, 4 * MIB, 16 * MIB)
)
"""Adds the sizes that only the plot needs."""
OBJECT = "Small object"
OBJECT_SAMPLES = 15
OBJECT_CALLS = 20
SECONDS_PER_CASE = 3.0
IDLE = "Idle CPU"
IDLE_SECONDS = 2.0

ONE_BY_ONE, GROUPED = "An op for each gradient", "One op for all"

SHAPED_BYTES = 64 * MIB

IN_FLIGHT = (10_000, 100_000)

MODELS = ("Perceptron with 48 MiB of weights", "ResNet-20", "400 tiny parameters")
DDP, FSDP = "DDP", "FSDP2"
ROUNDEL_TORCH = "roundel.torch"
DEEPSPEED, INTEL_MPI = "DeepSpeed", "Intel MPI"
ALONE = "alone"
"""The name of the baseline, in which the processes train without communicating."""
