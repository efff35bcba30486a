"""Time against size."""

from pathlib import Path

from cases import KIB, MIB


def draw(curves: dict[str, dict[int, float]], title: str, path: Path) -> None:
    """`curves` has each library's seconds by bytes."""
    import matplotlib.figure  # Only here, since no other part needs it installed.

    figure = matplotlib.figure.Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (library, curve), marker in zip(curves.items(), "os^x", strict=True):
        sizes = sorted(curve)
        axes.loglog(sizes, [curve[size] * 1e6 for size in sizes], marker=marker, label=library)
    ticks = {
        4: "4 B",
        64: "64 B",
        KIB: "1 KiB",
        64 * KIB: "64 KiB",
        MIB: "1 MiB",
        64 * MIB: "64 MiB",
    }
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    axes.set(title=title, xlabel="Size of the tensor", ylabel="Median time, µs")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "roundel"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
