"""Plots allreduce time against tensor size."""

from pathlib import Path

from cases import KIB, MIB


def draw(curves: dict[str, dict[int, float]], title: str, path: Path) -> None:
    """`curves` maps each library to its seconds for each size in bytes."""
    import matplotlib.figure  # Imported here, so that the other parts run without it.

    figure = matplotlib.figure.Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (library, curve), marker in zip(curves.items(), "os^x", strict=True):
        sizes = sorted(curve)
        axes.loglog(sizes, [curve[size] * 1e6 for size in sizes], marker=marker, label=library)
    ticks = [4, 64, KIB, 64 * KIB, MIB, 64 * MIB]
    axes.set_xticks(ticks, ["4 B", "64 B", "1 KiB", "64 KiB", "1 MiB", "64 MiB"])
    axes.minorticks_off()
    axes.set(title=title, xlabel="Size of the tensor", ylabel="Median time, µs")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "roundel"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
